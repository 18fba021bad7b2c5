"""The fixtures: the binary in an empty warehouse, and the servers, each started once for the whole run."""

import os
import uuid
from pathlib import Path

import pytest

pytest.register_assert_rewrite("harness")

from harness import servers  # noqa: E402
from harness import spark as delta_spark  # noqa: E402
from harness.binary import Dredge  # noqa: E402
from harness.proxy import Proxy  # noqa: E402
from harness.table import LocalTable, S3Table  # noqa: E402


@pytest.fixture(scope="session", autouse=True)
def no_real_cloud():
    """The clients inside this process must find the tests' servers and nothing else."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "AZURE_", "GOOGLE_")):
            del os.environ[name]
    os.environ |= dict.fromkeys(["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"], os.devnull)
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    for name in ["no_proxy", "NO_PROXY"]:
        os.environ[name] = "127.0.0.1," + os.environ.get(name, "localhost")


@pytest.fixture(scope="session")
def new_dredge(tmp_path_factory):
    assert "DREDGE_BIN" in os.environ, "set DREDGE_BIN, or run scripts/system-tests"

    def make():
        return Dredge(Path(os.environ["DREDGE_BIN"]).resolve(), tmp_path_factory.mktemp("home"), str(tmp_path_factory.mktemp("lake")))

    return make


@pytest.fixture
def dredge(new_dredge):
    dredge = new_dredge()
    yield dredge
    dredge.kill_all()


@pytest.fixture
def table(dredge):
    """What `dredge` calls t."""
    return LocalTable(Path(dredge.warehouse, "t"))


@pytest.fixture(scope="session")
def spark(tmp_path_factory):
    with delta_spark.session(tmp_path_factory.mktemp("spark")) as session:
        yield session


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    with servers.minio(tmp_path_factory.mktemp("minio")) as store:
        yield store


@pytest.fixture(scope="session")
def azure(tmp_path_factory):
    with servers.azurite(tmp_path_factory.mktemp("azurite")) as variables:
        yield variables


@pytest.fixture
def prefix():
    return uuid.uuid4().hex


@pytest.fixture
def direct(dredge, s3, prefix):
    """dredge with its warehouse on S3."""
    return dredge.using(f"s3://{servers.BUCKET}/{prefix}", **s3.variables)


@pytest.fixture
def s3_table(s3, prefix):
    """What `direct` and `proxied` call t."""
    return S3Table(s3, f"{prefix}/t")


@pytest.fixture
def proxy(s3):
    proxy = Proxy(s3)
    yield proxy
    proxy.close()


@pytest.fixture
def proxied(direct, proxy):
    """The warehouse of `direct`, reached through `proxy`."""
    return direct.using(AWS_ENDPOINT_URL=proxy.endpoint)
