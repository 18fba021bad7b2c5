"""Whatever spills says so when there is no room for it, and leaves every file as it was."""

import resource
import subprocess

import pytest

from harness.table import LocalTable

SETUP = "CREATE TABLE t AS SELECT id, sha2(CAST(id AS STRING), 256) AS text FROM range(1000000)"
JOBS = {
    "sort": "CREATE TABLE u AS SELECT * FROM t ORDER BY text",
    "aggregate": "CREATE TABLE u AS SELECT text, count(*) AS n FROM t GROUP BY text",
    "join": "CREATE TABLE u AS SELECT a.id, b.id AS other FROM t a JOIN t b ON a.text = b.text",
    "merge": "MERGE INTO t USING (SELECT id, upper(text) AS text FROM t) s ON t.id = s.id WHEN MATCHED THEN UPDATE SET *",
    "partitions": "CREATE TABLE u PARTITIONED BY (p) AS SELECT *, id % 500 AS p FROM t",
}


@pytest.fixture
def no_room(tmp_path):
    """Makes `tmp_path` a small disk where mounting is allowed. Elsewhere, it gives options that limit the size of files."""
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64k", "tmpfs", tmp_path], capture_output=True).returncode == 0:
        yield {}
        subprocess.run(["umount", tmp_path], check=True)
    else:
        yield {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (64_000, 64_000))}


@pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)
def test_a_full_spill_disk_is_a_clear_error(dredge, tmp_path, no_room, job):
    dredge.sql(SETUP)
    lake, flags = LocalTable(dredge.warehouse), ["--memory", "128MiB", "--threads", "2"]
    before = lake.files()
    message = dredge.sql(job, *flags, "--spill-dir", tmp_path, code=1, **no_room).stderr
    assert "cannot spill" in message and "--spill-dir" in message
    assert lake.files() == before and list(tmp_path.iterdir()) == []
    assert dredge.sql(job, *flags).row["num_affected_rows"] == 1_000_000


def test_a_repartition_that_spills_always_ends(dredge):
    """Two of its inputs must spill at the same moment for it to hang, which about one run in ten does."""
    dredge.sql(SETUP)
    for _ in range(20):
        query = "SELECT count(*) AS n, max(c) AS c FROM (SELECT text, count(*) AS c FROM t GROUP BY text)"
        assert dredge.sql(query, "--memory", "128MiB", "--threads", "2").row == {"n": 1_000_000, "c": 1}
