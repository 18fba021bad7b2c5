"""A job with an id survives its process, and applies once."""

import resource
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from harness.binary import finish, wait_until
from harness.jobs import JOBS, assert_holds, setup, untouched
from harness.proxy import COMMIT, DATA_FILE
from harness.rows import assert_same
from harness.table import LocalTable

# On disk nothing can hold a job back, so most of it must still lie ahead when its first outcome appears.
ROWS = 1_000_000
FEW_ROWS = 3_200
EXITS = {signal.SIGKILL: -signal.SIGKILL, signal.SIGTERM: 143, signal.SIGINT: 130}

each_job = pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)


@pytest.fixture(scope="module")
def template(new_dredge):
    dredge = new_dredge()
    dredge.sql(setup(ROWS))
    yield dredge.warehouse
    shutil.rmtree(dredge.warehouse)


@pytest.fixture
def loaded(dredge, template):
    shutil.copytree(template, dredge.warehouse, dirs_exist_ok=True)
    yield dredge
    dredge.kill_all()
    shutil.rmtree(dredge.warehouse)


def frozen_midway(dredge, table, arguments, statement=1):
    process = dredge.start(*arguments)
    wait_until(lambda: table.has_finished_task("nightly", statement), process)
    process.send_signal(signal.SIGSTOP)
    return process


def stop_midway(dredge, table, arguments, stop=signal.SIGKILL, statement=1):
    process = frozen_midway(dredge, table, arguments, statement)
    process.send_signal(stop)
    process.send_signal(signal.SIGCONT)
    finish(process, EXITS[stop])


def assert_applied_once(table, expected):
    assert table.versions() == [0, 1, 2]
    assert_holds(table, expected)
    assert table.journal() == []


@each_job
@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM], ids=lambda stop: stop.name)
def test_a_stopped_job_resumes(loaded, table, job, stop):
    stop_midway(loaded, table, job.arguments(ROWS), stop)
    assert_holds(table, untouched(ROWS))
    result = loaded.run(*job.arguments(ROWS)).row
    assert 0 < result["tasks_reused"] < result["tasks"]
    assert loaded.run(*job.arguments(ROWS)).row == result
    assert_applied_once(table, job.leaves(ROWS))
    if stop == signal.SIGTERM:
        assert table.uncommitted() == []


@each_job
def test_a_killed_job_resumes_on_s3(direct, proxied, proxy, s3_table, job):
    direct.sql(setup(FEW_ROWS))
    hold = proxy.hold("PUT", DATA_FILE, lambda number: number >= 10)
    process = proxied.start(*job.arguments(FEW_ROWS))
    hold.wait(process)
    wait_until(lambda: s3_table.has_finished_task("nightly"), process)
    process.kill()
    process.wait()
    proxy.mend()
    assert_holds(s3_table, untouched(FEW_ROWS))
    result = direct.run(*job.arguments(FEW_ROWS)).row
    assert 0 < result["tasks_reused"] < result["tasks"]
    assert_applied_once(s3_table, job.leaves(FEW_ROWS))


@each_job
def test_outputs_that_were_vacuumed_are_written_again(loaded, table, job):
    stop_midway(loaded, table, job.arguments(ROWS))
    for name in table.uncommitted():
        table.delete(name)
    assert loaded.run(*job.arguments(ROWS)).row["tasks_reused"] == 0
    assert_applied_once(table, job.leaves(ROWS))


def test_a_merge_whose_stored_rows_are_gone_starts_afresh(loaded, table):
    job = JOBS["merge"]
    stop_midway(loaded, table, job.arguments(ROWS))
    for name in table.journal():
        if not name.endswith(".json"):
            table.delete(name)
    assert "starting afresh" in loaded.run(*job.arguments(ROWS)).stderr
    assert_applied_once(table, job.leaves(ROWS))


def test_a_backfill_resumes_on_the_source_that_it_began_with(loaded, table):
    job = JOBS["backfill"]
    stop_midway(loaded, table, job.arguments(ROWS))
    loaded.sql("UPDATE source SET v = -1")
    assert loaded.run(*job.arguments(ROWS)).row["tasks_reused"] > 0
    assert_applied_once(table, job.leaves(ROWS))


def test_a_backfill_whose_source_was_vacuumed_starts_afresh(loaded, table):
    job = JOBS["backfill"]
    stop_midway(loaded, table, job.arguments(ROWS))
    loaded.sql("UPDATE source SET v = -1")
    LocalTable(Path(loaded.warehouse, "source")).open().vacuum(retention_hours=0, enforce_retention_duration=False, dry_run=False)
    assert loaded.run(*job.arguments(ROWS)).row["tasks_reused"] == 0
    ids, v = job.leaves(ROWS)
    v[ROWS:] = -1
    assert_applied_once(table, (ids, v))


def test_a_merge_resumes_on_the_source_that_it_began_with(loaded, table):
    arguments = ["merge", "t", "--source", "news.parquet", "--on", "id", "--job-id", "nightly", "--threads", "1"]
    loaded.sql("SELECT id, p, -1 AS v, upper(text) AS text FROM t WHERE id % 3 = 0", "--output", "news.parquet")
    stop_midway(loaded, table, arguments)
    loaded.sql("SELECT id, p, -2 AS v, text FROM t WHERE id % 5 = 0", "--output", "news.parquet")
    assert loaded.run(*arguments).row["tasks_reused"] > 0
    ids, v = untouched(ROWS)
    v[::3] = -1
    assert_applied_once(table, (ids, v))


def test_a_script_resumes_at_its_statement(loaded, table):
    job = JOBS["backfill"]
    arguments = job.arguments(ROWS)
    # Run again, the DELETE that found nothing would remove what the INSERT wrote.
    arguments[1] = f"DELETE FROM t WHERE id >= {ROWS}; UPDATE t SET v = v + 1 WHERE id = 0; {job.sql}"
    stop_midway(loaded, table, arguments, statement=3)
    results = loaded.run(*arguments).rows
    assert results[2]["tasks_reused"] > 0
    last = table.version()
    assert loaded.run(*arguments).rows == results
    assert table.version() == last
    ids, v = job.leaves(ROWS)
    v[0] = 1
    assert_holds(table, (ids, v))


def test_an_id_serves_one_request(loaded, table):
    job, other = JOBS["merge"], ["sql", "DELETE FROM t", "--job-id", "nightly"]
    stop_midway(loaded, table, job.arguments(ROWS))
    assert "another request" in loaded.run(*other, code=2).stderr
    assert loaded.run(*job.arguments(ROWS)).row["tasks_reused"] > 0
    assert "another request" in loaded.run(*other, code=2).stderr
    assert_applied_once(table, job.leaves(ROWS))


@each_job
def test_an_owner_that_wakes_after_its_successor_harms_nothing(loaded, table, job):
    stale = frozen_midway(loaded, table, job.arguments(ROWS))
    result = loaded.run(*job.arguments(ROWS)).row
    stale.send_signal(signal.SIGCONT)
    assert finish(stale).row == result
    assert_applied_once(table, job.leaves(ROWS))


def test_two_live_runs_that_both_reach_the_commit_make_one(direct, proxied, proxy, s3_table):
    job = JOBS["backfill"]
    direct.sql(setup(FEW_ROWS))
    hold = proxy.hold("PUT", COMMIT)
    first = proxied.start(*job.arguments(FEW_ROWS))
    hold.wait(first)
    result = direct.run(*job.arguments(FEW_ROWS)).row
    assert result["tasks_reused"] == result["tasks"]
    hold.release()
    assert finish(first).row == result
    assert_applied_once(s3_table, job.leaves(FEW_ROWS))


def test_an_interrupted_job_without_an_id_removes_its_files(loaded, table):
    before = table.files()
    process = loaded.start("sql", JOBS["zorder"].sql, "--threads", "1")
    wait_until(lambda: len(table.files()) > len(before) + 2, process)
    process.send_signal(signal.SIGINT)
    assert "unchanged" in finish(process, EXITS[signal.SIGINT]).stderr
    assert table.files() == before


def test_a_transaction_version_applies_once(dredge, table):
    def write(app, version, value):
        settings = [f"--set=spark.databricks.delta.write.{setting}" for setting in (f"txnAppId={app}", f"txnVersion={version}")]
        return dredge.sql(f"INSERT INTO t VALUES ({value})", *settings).row["version"]

    dredge.sql("CREATE TABLE t (n INT)")
    assert [write("a", 5, 1), write("a", 5, 2), write("a", 4, 3), write("b", 5, 4), write("a", 6, 5)] == [1, None, None, 2, 3]
    assert_same(table.rows(), [(1,), (4,), (5,)])
    assert table.open().transaction_version("a") == 6


@pytest.fixture
def small_disk(dredge):
    """Yields a function that runs a command with too little room: on a real full disk where mounting is allowed."""

    def mount(options):
        return subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", dredge.warehouse], capture_output=True)

    def run_on_full_disk(arguments):
        mount(f"remount,size={shutil.disk_usage(dredge.warehouse).used + (1 << 20)}").check_returncode()
        ended = dredge.run(*arguments, code=1)
        mount("remount,size=256m").check_returncode()
        return ended

    def run_with_file_limit(arguments):
        return dredge.run(*arguments, code=1, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000)))

    if mount("size=256m").returncode == 0:
        yield run_on_full_disk
        subprocess.run(["umount", dredge.warehouse], check=True)
    else:
        yield run_with_file_limit


@each_job
def test_a_full_disk_leaves_the_table_as_it_was(dredge, table, small_disk, job):
    rows = 320_000
    dredge.sql(setup(rows))
    before = table.files()
    assert table.url in small_disk(job.arguments(rows)[:2]).stderr
    assert table.files() == before
    small_disk(job.arguments(rows))
    assert_holds(table, untouched(rows))
    dredge.run(*job.arguments(rows))
    assert_applied_once(table, job.leaves(rows))
    assert table.uncommitted() == []
