"""The jobs and the SQL suite on S3 and Azure, and where credentials come from and must not go."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from harness.jobs import JOBS, setup
from harness.proxy import COMMIT, hang_up, refuse
from harness.rows import assert_same
from harness.servers import BUCKET

CREATE = "CREATE TABLE t AS SELECT 1 AS n"


@pytest.fixture(params=["s3", "azure"])
def remote(request, dredge, prefix):
    if request.param == "s3":
        return request.getfixturevalue("direct")
    return dredge.using(f"az://{BUCKET}/{prefix}", **request.getfixturevalue("azure"))


@pytest.mark.cargo
def test_the_sql_suite_passes_in_one_process_and_on_two_workers(remote):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("DREDGE_")}
    environment |= remote.variables | {"DREDGE_SLT_WAREHOUSE": remote.warehouse}
    command = ["cargo", "test", "--release", "--locked", "--test", "suite", "slt"]
    ended = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert "slt::every_file_passes ... ok" in ended.stdout and "slt::every_file_passes_on_two_workers ... ok" in ended.stdout


def test_each_job_runs_with_a_journal_and_applies_once(remote):
    rows = 320
    remote.sql(setup(rows))
    script = ";".join(JOBS[name].sql.format(rows=rows) for name in ["merge", "compact", "zorder", "backfill"])
    results = remote.sql(script, "--job-id", "nightly").rows
    assert [result["version"] for result in results] == [2, 3, 4, 5]
    assert remote.sql(script, "--job-id", "nightly").rows == results
    expected = [(key, key * 7 % 1000 + (1000 if key < rows and key % 3 == 0 else 0)) for key in range(2 * rows)]
    assert_same(remote.query("SELECT id, v FROM t"), expected)


def test_s3a_is_s3(direct, s3_table):
    direct.sql(CREATE)
    assert direct.sql(f"SELECT * FROM delta.`{s3_table.url.replace('s3:', 's3a:')}`").rows == [{"n": 1}]


@pytest.fixture
def keyless(direct):
    return direct.using(AWS_ACCESS_KEY_ID=None, AWS_SECRET_ACCESS_KEY=None)


def write_aws_file(dredge, name, text):
    (dredge.home / ".aws").mkdir(exist_ok=True)
    (dredge.home / ".aws" / name).write_text(text)


@pytest.mark.parametrize("profile", [None, "lake"])
def test_keys_come_from_a_profile(keyless, s3, s3_table, profile):
    keys = f"aws_access_key_id = {s3.key_id}\naws_secret_access_key = {s3.secret}"
    write_aws_file(keyless, "credentials", f"[other]\naws_access_key_id = x\naws_secret_access_key = y\n[{profile or 'default'}]\n{keys}\n")
    keyless.using(AWS_PROFILE=profile).sql(CREATE)
    assert_same(s3_table.rows(), [(1,)])


def test_keys_come_from_a_credential_process_once(keyless, s3, s3_table):
    (keyless.home / "keys.json").write_text(json.dumps({"Version": 1, "AccessKeyId": s3.key_id, "SecretAccessKey": s3.secret}))
    write_aws_file(keyless, "config", "[profile lake]\ncredential_process = sh -c 'echo called >>calls; cat keys.json'\n")
    keyless.using(AWS_PROFILE="lake").sql(CREATE)
    assert_same(s3_table.rows(), [(1,)])
    assert (keyless.home / "calls").read_text() == "called\n"


def test_a_failing_credential_process_is_not_quoted(keyless):
    write_aws_file(keyless, "config", "[default]\ncredential_process = sh -c 'echo hush-hush; echo hush-hush >&2'\n")
    message = keyless.sql(CREATE, code=1).stderr
    assert "no credentials" in message and "hush-hush" not in message


def test_an_unknown_profile_is_named(keyless):
    assert "nobody" in keyless.using(AWS_PROFILE="nobody").sql(CREATE, code=2).stderr


def test_keys_reach_no_output_journal_or_log(direct, proxied, proxy, s3, s3_table):
    merge = ["MERGE INTO t USING (SELECT 1 AS n) s ON t.n = s.n WHEN MATCHED THEN UPDATE SET n = 2", "--job-id", "nightly"]
    runs = [direct.sql(CREATE), direct.sql(*merge, "--dry-run"), direct.sql("DESCRIBE DETAIL t; DESCRIBE HISTORY t; SET")]
    runs += [direct.sql(f"EXPLAIN SELECT * FROM delta.`{s3_table.url}`"), direct.run("sql", "--help")]
    proxy.on("PUT", COMMIT, hang_up)
    runs.append(proxied.using(DREDGE_STORAGE_RETRIES=0).sql(*merge, code=6))
    # S3 echoes the key's id, and a session's token, in its refusals.
    proxy.on("GET", "", refuse(403, "SignatureDoesNotMatch", f"<AWSAccessKeyId>{s3.key_id}</AWSAccessKeyId>"))
    runs.append(proxied.sql("SELECT * FROM t", code=1))
    runs.append(direct.using(AWS_SECRET_ACCESS_KEY=f"wrong{s3.secret}").sql("SELECT * FROM t", code=1))
    assert s3_table.journal()
    for text in [*((run.stdout + run.stderr).encode() for run in runs), *map(s3_table.read, s3_table.files())]:
        assert s3.secret.encode() not in text and s3.key_id.encode() not in text


def test_an_azure_signature_stays_out_of_errors(dredge, azure, prefix):
    connection = [pair for pair in azure["AZURE_STORAGE_CONNECTION_STRING"].split(";") if not pair.startswith("AccountKey")]
    connection.append("SharedAccessSignature=sv=2022-11-02&sp=r&sig=hushhush")
    signed = dredge.using(f"az://{BUCKET}/{prefix}", **azure | {"AZURE_STORAGE_CONNECTION_STRING": ";".join(connection)})
    message = signed.sql("SELECT * FROM t", code=1).stderr
    assert prefix in message and "hushhush" not in message
