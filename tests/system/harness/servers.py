"""MinIO, etcd and Azurite, each on a free loopback port with made-up credentials."""

import base64
import os
import secrets
import shutil
import socket
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.error import URLError
from urllib.request import ProxyHandler, build_opener

import boto3
from azure.storage.blob import BlobServiceClient

from harness.binary import wait_until

TOOLS = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dredge"
BUCKET = "lake"
REGION = "us-east-1"


def tool(path):
    assert (TOOLS / path).exists(), f"{TOOLS / path} is missing; scripts/system-tests installs it"
    return TOOLS / path


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def answers(url):
    try:
        build_opener(ProxyHandler({})).open(url, timeout=10).close()
    except (URLError, OSError):
        return False
    return True


@contextmanager
def serving(command, folder, variables, is_ready):
    environment = {"PATH": os.environ["PATH"], "HOME": str(folder), **variables}
    with open(folder / "server.log", "w") as log:
        server = subprocess.Popen(command, env=environment, cwd=folder, stdout=log, stderr=log)
    try:
        wait_until(is_ready, server)
        yield
    finally:
        server.kill()
        server.wait()
        shutil.rmtree(folder / "data", ignore_errors=True)


@dataclass
class S3:
    port: int
    key_id: str
    secret: str

    def __post_init__(self):
        self.endpoint = f"http://127.0.0.1:{self.port}"
        keys = {"aws_access_key_id": self.key_id, "aws_secret_access_key": self.secret}
        self.client = boto3.client("s3", endpoint_url=self.endpoint, region_name=REGION, **keys)
        self.variables = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ALLOW_HTTP": "true",
            "AWS_REGION": REGION,
            "AWS_ACCESS_KEY_ID": self.key_id,
            "AWS_SECRET_ACCESS_KEY": self.secret,
            # A client that overlooks its keys must not go on to the machine's metadata service.
            "AWS_METADATA_ENDPOINT": self.endpoint,
        }


@contextmanager
def minio(folder):
    store = S3(free_port(), f"key{secrets.token_hex(6)}", secrets.token_hex(16))
    command = [tool("servers/bin/minio"), "server", "data", "--quiet", "--address", f"127.0.0.1:{store.port}"]
    variables = {"MINIO_ROOT_USER": store.key_id, "MINIO_ROOT_PASSWORD": store.secret}
    variables |= dict.fromkeys(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"], "off")
    with serving(command, folder, variables, lambda: answers(f"{store.endpoint}/minio/health/cluster")):
        store.client.create_bucket(Bucket=BUCKET)
        yield store


@contextmanager
def etcd(folder, certificate=None):
    """Yields its URL. With a certificate, it serves only clients that have one from the same authority."""
    port = free_port()
    url, peers = f"{'https' if certificate else 'http'}://127.0.0.1:{port}", "http://127.0.0.1:0"
    command = [tool("etcd/bin/etcd"), "--data-dir", "data", "--listen-client-urls", url, "--advertise-client-urls", url]
    command += ["--listen-peer-urls", peers, "--initial-advertise-peer-urls", peers, "--initial-cluster", f"default={peers}"]
    if certificate:
        command += ["--client-cert-auth", "--trusted-ca-file", certificate.ca]
        command += ["--cert-file", certificate.cert, "--key-file", certificate.key]
    with serving(command, folder, {}, lambda: "ready to serve client requests" in (folder / "server.log").read_text()):
        yield url


@contextmanager
def azurite(folder):
    """Yields the variables that lead a client to it."""
    port, account, key = free_port(), "dredgetest", base64.b64encode(secrets.token_bytes(32)).decode()
    endpoint = f"http://127.0.0.1:{port}/{account}"
    command = [tool("azurite/node_modules/.bin/azurite-blob"), "--blobHost", "127.0.0.1", "--blobPort", str(port)]
    command += ["--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck", "--silent"]
    connection = f"DefaultEndpointsProtocol=http;AccountName={account};AccountKey={key};BlobEndpoint={endpoint}"
    with serving(command, folder, {"AZURITE_ACCOUNTS": f"{account}:{key}"}, lambda: is_listening(port)):
        BlobServiceClient.from_connection_string(connection).create_container(BUCKET)
        # The second keeps a client that overlooks its key away from the machine's metadata service.
        yield {"AZURE_STORAGE_CONNECTION_STRING": connection, "AZURE_MSI_ENDPOINT": endpoint}
