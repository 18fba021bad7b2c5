"""S3 misbehaves, through the proxy; the table is the old one or the new, and a job commits once."""

import re

import pytest

from harness.binary import finish
from harness.jobs import JOBS, assert_holds, setup
from harness.proxy import COMMIT, DATA_FILE, hang_up, ignore_condition, lose_reply, refuse, reset
from harness.rows import assert_same
from harness.servers import BUCKET

INSERT = "INSERT INTO t VALUES (2)"
# About 20 MB that do not compress, so three parts.
LARGE_INSERT = "INSERT INTO t SELECT xxhash64(id) FROM range(2500000)"


@pytest.fixture
def before(direct, s3_table):
    """The files of a table with one row."""
    direct.sql("CREATE TABLE t AS SELECT CAST(1 AS BIGINT) AS n")
    return s3_table.files()


def assert_inserted_once(table):
    assert table.versions() == [0, 1]
    assert_same(table.rows(), [(1,), (2,)])
    assert table.uncommitted() == table.journal() == []


@pytest.mark.parametrize(("job", "status"), [("merge", 503), ("compact", 429), ("zorder", 503), ("backfill", 429)])
def test_a_throttled_job_finishes(direct, proxied, proxy, s3_table, job, status):
    rows = 640
    direct.sql(setup(rows))
    commits = proxy.on("PUT", COMMIT, refuse(status, "SlowDown"), lambda number: number < 2)
    others = proxy.on(".*", "", refuse(status, "SlowDown"), lambda number: number % 9 == 0)
    proxied.run(*JOBS[job].arguments(rows))
    assert len(commits.hit) == 2 and len(others.hit) > 5
    assert s3_table.versions() == [0, 1, 2]
    assert_holds(s3_table, JOBS[job].leaves(rows))


def test_a_store_that_takes_no_data_fails_the_job(proxied, proxy, s3_table, before):
    proxy.on("PUT", DATA_FILE, refuse(503, "SlowDown"))
    assert "503" in proxied.using(DREDGE_STORAGE_RETRIES=1).sql(INSERT, code=1).stderr
    assert s3_table.files() == before


def stored_but_refused(request):
    request.forward()
    return refuse(500, "InternalError")(request)


@pytest.mark.usefixtures("before")
@pytest.mark.parametrize("fault", [lose_reply, stored_but_refused])
@pytest.mark.parametrize("retries", [0, 3])
def test_a_commit_whose_reply_is_lost_succeeds(proxied, proxy, s3_table, fault, retries):
    rule = proxy.on("PUT", COMMIT, fault, lambda number: number == 0)
    assert proxied.using(DREDGE_STORAGE_RETRIES=retries).sql(INSERT).row["version"] == 1
    assert rule.hit
    assert_inserted_once(s3_table)


@pytest.mark.usefixtures("before")
def test_journal_records_whose_replies_are_lost_do_not_depose_their_owner(proxied, proxy, s3_table):
    rule = proxy.on("PUT", r"/_dredge/jobs/.*\.json$", stored_but_refused, lambda number: number % 2 == 0)
    assert proxied.sql(INSERT, "--job-id", "once").stderr == ""
    assert len(rule.hit) > 1
    assert_inserted_once(s3_table)


@pytest.mark.usefixtures("before")
def test_a_409_that_kept_nothing_is_tried_again_at_the_same_version(proxied, proxy, s3_table):
    rule = proxy.on("PUT", COMMIT, refuse(409, "ConditionalRequestConflict"), lambda number: number < 2)
    assert proxied.using(DREDGE_STORAGE_RETRIES=0).sql(INSERT).row["version"] == 1
    assert len(rule.hit) == 2
    assert_inserted_once(s3_table)


@pytest.mark.usefixtures("before")
@pytest.mark.parametrize("flags", [[], ["--job-id", "chosen"]], ids=["generated id", "chosen id"])
@pytest.mark.parametrize("fate", [lose_reply, hang_up], ids=["stored", "not stored"])
def test_a_store_that_vanishes_at_the_commit_is_settled_by_the_printed_id(direct, proxied, proxy, s3_table, fate, flags):
    def vanish(request):
        proxy.on(".*", "", hang_up)
        return fate(request)

    proxy.on("PUT", COMMIT, vanish, lambda number: number == 0)
    message = proxied.using(DREDGE_STORAGE_RETRIES=0).sql(INSERT, *flags, code=6).stderr
    assert s3_table.version() == (1 if fate is lose_reply else 0)
    job_id = re.search(r"--job-id ([^\s,]+)", message)[1]
    for _ in range(2):
        assert direct.sql(INSERT, "--job-id", job_id).row["version"] == 1
    assert s3_table.versions() == [0, 1]
    assert_same(s3_table.rows(), [(1,), (2,)])


@pytest.mark.usefixtures("before")
def test_the_commit_of_a_killed_run_lands_while_its_successor_commits(proxied, proxy, s3_table):
    late, successors = proxy.hold("PUT", COMMIT, lambda number: number == 0), proxy.hold("PUT", COMMIT)
    killed = proxied.start("sql", INSERT, "--job-id", "once")
    late.wait(killed)
    killed.kill()
    successor = proxied.start("sql", INSERT, "--job-id", "once")
    successors.wait(successor)

    def land_first(request):
        reply = request.forward()
        successors.release()
        return reply

    late.release(land_first)
    assert finish(successor).row["version"] == 1
    assert_inserted_once(s3_table)


@pytest.mark.usefixtures("before")
def test_a_delete_on_a_broken_connection_is_tried_again(proxied, proxy, s3_table):
    rule = proxy.on("POST|DELETE", "", reset, lambda number: number % 2 == 0)
    proxied.sql(INSERT, "--job-id", "once")
    assert rule.hit
    assert_inserted_once(s3_table)


def test_a_store_that_ignores_the_condition_is_refused(proxied, proxy, s3_table, before):
    proxy.on("PUT", "", ignore_condition)
    assert "If-None-Match" in proxied.sql(INSERT, code=5).stderr
    assert s3_table.files() == before
    assert proxied.sql("SELECT * FROM t").rows == [{"n": 1}]


@pytest.mark.usefixtures("before")
def test_a_large_file_goes_up_in_parts_and_comes_down_in_ranges(proxied, proxy, s3_table):
    parts = proxy.on("PUT", "partNumber=2", refuse(503, "SlowDown"), lambda number: number == 0)
    proxied.sql(LARGE_INSERT)
    assert parts.seen == 2
    ranges = []

    def note_range(request):
        ranges.append(request.headers.get("range"))
        return request.forward()

    proxy.on("GET", DATA_FILE, note_range)
    totals = "count(n) AS rows, sum(n % 1000) AS total"
    assert proxied.sql(f"SELECT {totals} FROM t").rows == s3_table.rows(totals).to_pylist()
    assert len(ranges) > 2 and all(ranges)


@pytest.mark.parametrize(("method", "path"), [("PUT", "partNumber=2"), ("POST", "uploadId=")], ids=["a part", "the completion"])
def test_a_failed_multipart_upload_is_aborted(proxied, proxy, s3, s3_table, before, method, path):
    rule = proxy.on(method, path, refuse(403, "AccessDenied"))
    proxied.sql(LARGE_INSERT, code=1)
    key = rule.hit[0].removeprefix(f"/{BUCKET}/").partition("?")[0]
    assert s3.client.list_multipart_uploads(Bucket=BUCKET, Prefix=key).get("Uploads", []) == []
    assert s3_table.files() == before


@pytest.mark.usefixtures("before")
def test_a_broken_connection_does_not_fail_the_check_for_conditional_put(proxied, proxy, s3_table):
    rule = proxy.on("PUT", r".*/_dredge/probe-.*", hang_up, lambda number: number == 1)
    assert proxied.using(DREDGE_STORAGE_RETRIES=0).sql(INSERT).row["version"] == 1
    assert len(rule.hit) == 1
    assert_inserted_once(s3_table)
