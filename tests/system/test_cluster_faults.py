"""A MERGE, a Z-order and a backfill on S3 lose a worker, their coordinator or their leader, and each commits once.

The three run side by side. The proxy holds one request of each, so every fault strikes in the middle of all three.
"""

import contextlib
import signal
import subprocess
import threading

import pytest

from harness import servers
from harness.binary import finish, wait_until
from harness.cluster import ONE_PARTITION, ROWS, Link, Run, coordinator, leader_and_standby, worker
from harness.jobs import JOBS, PARTITIONS, setup
from harness.proxy import COMMIT, DATA_FILE, Hold, Proxy, refuse
from harness.table import LocalTable, S3Table

PIPELINE = """
tables:
  bronze: {sql: SELECT * FROM t, partition_by: [p]}
  silver: {sql: SELECT * FROM bronze, partition_by: [p]}
  gold: {sql: "SELECT count(*) AS n, sum(id) AS total FROM silver"}
"""


@pytest.fixture(scope="module")
def etcd(tmp_path_factory):
    with servers.etcd(tmp_path_factory.mktemp("etcd")) as url:
        yield url


@pytest.fixture(scope="module")
def template(new_dredge):
    dredge = new_dredge()
    dredge.sql(setup(ROWS))
    return LocalTable(dredge.warehouse)


@pytest.fixture
def prepare(direct, s3, prefix, template):
    return lambda name: Run.prepare(name, direct, s3, prefix, template)


@pytest.fixture
def runs(prepare):
    return [prepare(name) for name in ["merge", "zorder", "backfill"]]


def hold_midway(runs, proxy, url, has_ids=False):
    for run in runs:
        run.start_held(proxy, url, *(["--job-id", run.name] if has_ids else []))
    return [run.finished_tasks() for run in runs]


def release(runs):
    for run in runs:
        run.hold.release()


def assert_resumed(runs, finished):
    for run, tasks in zip(runs, finished, strict=True):
        result = run.result()
        assert 0 < tasks <= result["tasks_reused"] < result["tasks"]


def kill_with_lease(leader, etcd, prefix):
    """Spares the wait for the lease's end. Any standby joins the line again."""
    leader.signal(signal.SIGKILL)
    leader.process.wait()
    etcdctl = [servers.tool("etcd/bin/etcdctl"), "--endpoints", etcd, "del", "--prefix", f"{prefix}/coordinators/"]
    subprocess.run(etcdctl, env={}, check=True, capture_output=True)


def test_a_worker_is_killed(proxied, proxy, direct, runs):
    url = coordinator(direct).address
    doomed = worker(proxied, url)
    hold_midway(runs, proxy, url, has_ids=True)
    worker(direct, url)
    doomed.signal(signal.SIGKILL)
    for run in runs:
        run.result()


def test_a_worker_is_cut_off_finishes_its_tasks_in_vain_and_comes_back(proxied, proxy, direct, runs):
    url = coordinator(direct).address
    with Link(url) as link:
        lonely = worker(proxied, link.url)
        hold_midway(runs, proxy, url, has_ids=True)
        link.cut()
        release(runs)
        other = worker(direct, url)
        for run in runs:
            run.result()
        link.mend()
        other.signal(signal.SIGTERM)
        finish(other.process)
        lonely.logs("joined", times=2)
        assert runs[0].dredge.sql("SELECT count(DISTINCT id) AS n FROM t", "--coordinator", url).row == {"n": ROWS}
        for run in runs:
            run.assert_applied_once()


@pytest.mark.parametrize("fault", ["hangs", "refuses"])
def test_a_task_goes_to_another_worker_if_its_own_cannot_reach_storage(direct, s3, prepare, fault):
    run, broken, slow = prepare("zorder"), Proxy(s3), Proxy(s3)
    try:
        url = coordinator(direct, "--task-timeout", "5" if fault == "hangs" else "3600").address
        # The sound worker is kept busy until the other has met the fault.
        busy = slow.hold("GET", DATA_FILE)
        rule = broken.on("GET", DATA_FILE, refuse(403, "AccessDenied") if fault == "refuses" else Hold())
        for proxy in [slow, broken]:
            worker(direct.using(AWS_ENDPOINT_URL=proxy.endpoint), url, slots=1)
        run.start(url)
        wait_until(lambda: rule.hit, run.client)
        busy.release()
        run.result()
    finally:
        broken.close()
        slow.close()


def test_four_workers_that_die_on_one_task_end_its_job(proxied, proxy, direct):
    direct.sql("CREATE TABLE t AS SELECT id FROM range(10)")
    leader = coordinator(direct)
    rule = proxy.on("GET", DATA_FILE, Hold())
    client = direct.start("sql", "SELECT id FROM t", "--coordinator", leader.address)
    for _ in range(4):
        doomed, before = worker(proxied, leader.address, slots=1), len(rule.hit)
        wait_until(lambda before=before: len(rule.hit) > before, client)
        doomed.signal(signal.SIGKILL)
        doomed.process.wait()
    assert "4 workers died" in finish(client, 1).stderr
    worker(direct, leader.address)
    assert len(direct.sql("SELECT id FROM t", "--coordinator", leader.address).rows) == 10


@pytest.mark.parametrize(
    ("method", "script"),
    [("PUT", JOBS["zorder"].sql), ("GET", " UNION ALL ".join(["SELECT id FROM one"] * PARTITIONS))],
    ids=["many plans", "one stage"],
)
def test_a_small_job_passes_one_that_had_every_slot(proxied, proxy, direct, prepare, method, script):
    long, small, passes = prepare("zorder"), prepare("merge"), threading.Semaphore(0)
    long.dredge.sql("CREATE TABLE one AS SELECT id FROM range(10)")
    url = coordinator(direct).address
    worker(proxied, url, slots=4)
    rule = proxy.on(method, "/zorder/.*part-", lambda request: passes.acquire() and request.forward())
    try:
        client = long.dredge.start("sql", script, "--coordinator", url)
        wait_until(lambda: len(rule.hit) >= 4, client)
        small.start(url)
        # Whenever the long job has had every slot for a second, one of its tasks goes on.
        for released in range(PARTITIONS - 4):
            wait_until(lambda released=released: len(rule.hit) >= 4 + released or small.client.poll() is not None)
            with contextlib.suppress(subprocess.TimeoutExpired):
                small.client.wait(1)
                break
            passes.release()
        assert small.client.poll() is not None and client.poll() is None
        small.result()
    finally:
        passes.release(1000)
    finish(client)


def test_the_only_coordinator_is_killed_and_started_again(proxied, proxy, direct, runs):
    first = coordinator(direct, listen=f"127.0.0.1:{servers.free_port()}")
    worker(proxied, first.address)
    finished = hold_midway(runs, proxy, first.address, has_ids=True)
    first.signal(signal.SIGKILL)
    for run in runs:
        assert f"--job-id {run.name}" in finish(run.client, 6).stderr
        assert run.table.versions() == [0, 1]
    release(runs)
    first.process.wait()
    second = coordinator(direct, listen=first.address.removeprefix("http://"))
    for run in runs:
        run.start(second.address, "--job-id", run.name)
    assert_resumed(runs, finished)


def test_the_leader_is_killed(proxied, proxy, direct, runs, etcd, prefix):
    leader, standby = leader_and_standby(direct, etcd, prefix)
    urls = f"{leader.address},{standby.address}"
    worker(proxied, urls)
    finished = hold_midway(runs, proxy, urls)
    leader.signal(signal.SIGKILL)
    release(runs)
    assert_resumed(runs, finished)
    assert [run.table.journal() for run in runs] == [[]] * 3


def test_a_leader_that_wakes_past_its_lease_deletes_nothing_of_its_successor(proxied, proxy, direct, runs, etcd, prefix):
    leader, standby = leader_and_standby(direct, etcd, prefix)
    # One URL is enough, whichever it is.
    worker(proxied, standby.address)
    finished = hold_midway(runs, proxy, standby.address)
    leader.signal(signal.SIGSTOP)
    for run in runs:
        wait_until(lambda run=run: run.journal_count('"request"') >= 2, run.client)
    leader.signal(signal.SIGCONT)
    leader.logs("is left to the next leader", times=3)
    release(runs)
    assert_resumed(runs, finished)
    assert [job["state"] for job in direct.run("jobs", "list", "--coordinator", leader.address).rows] == ["succeeded"] * 3


def test_a_leader_that_wakes_past_its_lease_in_mid_commit_commits_nothing(proxied, proxy, direct, runs, etcd, prefix):
    leader = coordinator(proxied, "--etcd", etcd, "--etcd-prefix", prefix)
    leader.logs("leading")
    standby = coordinator(direct, "--etcd", etcd, "--etcd-prefix", prefix)
    urls = f"{leader.address},{standby.address}"
    worker(direct, urls)
    for run in runs:
        run.hold = proxy.hold("PUT", run.table.prefix[:-1] + COMMIT)
        run.start(urls)
    for run in runs:
        run.hold.wait(run.client)
    leader.signal(signal.SIGSTOP)
    for run in runs:
        result = run.result()
        assert result["tasks_reused"] == result["tasks"]
    release(runs)
    leader.signal(signal.SIGCONT)
    leader.logs("is left to the next leader", times=3)
    for run in runs:
        run.assert_applied_once()


def test_a_leader_that_is_cut_off_from_etcd_steps_down_and_sends_clients_on(proxied, proxy, direct, prepare, etcd, prefix):
    run = prepare("merge")
    with Link(etcd) as link:
        leader, standby = leader_and_standby(direct, link.url, prefix, standby_etcd=etcd)
        worker(proxied, leader.address)
        finished = hold_midway([run], proxy, leader.address)
        link.cut()
        leader.logs("no longer leading")
        release([run])
        assert_resumed([run], finished)
        assert direct.run("jobs", "list", "--coordinator", leader.address).row["state"] == "succeeded"
        link.mend()
        leader.logs(f"standing by; the leader is {standby.address}")


def test_a_leader_that_is_stopped_hands_over_its_whole_queue(proxied, proxy, direct, prepare, etcd, prefix):
    run = prepare("merge")
    leader, standby = leader_and_standby(direct, etcd, prefix)
    worker(proxied, standby.address)
    client = run.dredge.using(DREDGE_COORDINATOR=standby.address)

    def states():
        return {job["job_id"]: job["state"] for job in client.run("jobs", "list").rows}

    ended = client.sql("CREATE TABLE u AS SELECT 1 AS n", "--job-id", "ended").row
    script = f"SELECT 1 AS n; INSERT INTO u VALUES (2); {run.job.sql.format(rows=ROWS)}; SELECT count(*) AS n FROM u"
    run.hold = proxy.hold("PUT", run.table.prefix + ".*part-", lambda number: number >= 8)
    run.client = client.start("sql", script, "--job-id", "script")
    run.finished_tasks()
    unwanted, orphan = (client.start("sql", "DELETE FROM t WHERE id = 1", "--job-id", name) for name in ["unwanted", "orphan"])
    wait_until(lambda: states().keys() >= {"unwanted", "orphan"}, orphan)
    orphan.kill()
    elsewhere = client.using(direct.warehouse).sql("DELETE FROM t WHERE id = 1", "--job-id", "orphan", code=2)
    assert "in use for another request" in elsewhere.stderr
    client.run("jobs", "cancel", "unwanted")
    finish(unwanted, 143)
    leader.signal(signal.SIGTERM)
    finish(leader.process)
    run.hold.release()

    before, inserted, merged, after = finish(run.client).rows
    assert (before, inserted["version"], merged["num_updated_rows"], after) == ({"n": 1}, 1, len(range(0, ROWS, 3)), {"n": 2})
    assert client.run("jobs", "watch", "orphan").row["num_deleted_rows"] == 1
    assert client.run("jobs", "watch", "ended").row == ended
    assert states() == {"ended": "succeeded", "script": "succeeded", "unwanted": "cancelled", "orphan": "succeeded"}
    assert run.table.versions() == [0, 1, 2, 3]


def test_jobs_on_one_table_keep_their_order_under_the_next_leader(proxied, proxy, direct, prepare, etcd, prefix):
    run = prepare("merge")
    leader, standby = leader_and_standby(direct, etcd, prefix)
    worker(proxied, standby.address)
    client = run.dredge.using(DREDGE_COORDINATOR=standby.address)
    [finished] = hold_midway([run], proxy, standby.address)
    waiting = []
    for number in range(3):
        waiting.append(client.start("sql", f"DELETE FROM t WHERE id = {number}"))
        wait_until(lambda: [job["state"] for job in client.run("jobs", "list").rows].count("queued") == len(waiting), waiting[-1])
    leader.signal(signal.SIGTERM)
    finish(leader.process)
    run.hold.release()
    results = [finish(process).row for process in [run.client, *waiting]]
    assert [result["version"] for result in results] == [2, 3, 4, 5]
    assert results[0]["tasks_reused"] >= finished


def test_a_job_that_no_leader_survives_is_given_up(dredge, etcd, prefix):
    def lead():
        server = coordinator(dredge, "--etcd", etcd, "--etcd-prefix", prefix)
        server.logs("leading")
        return server

    # With no worker, the job stays unfinished.
    leader = lead()
    client = dredge.start("sql", "CREATE TABLE t AS SELECT 1 AS n", "--job-id", "deadly", "--coordinator", leader.address)
    leader.logs("job deadly started")
    client.kill()
    for _ in range(9):
        kill_with_lease(leader, etcd, prefix)
        leader = lead()
        leader.logs("job deadly taken over")
    ended = dredge.run("jobs", "watch", "deadly", "--coordinator", leader.address, code=6)
    assert "8 leaders in a row" in ended.stderr and "--job-id deadly" in ended.stderr


def test_a_pipeline_goes_on_under_the_next_leader_and_rebuilds_each_table_once(proxied, proxy, direct, prepare, etcd, prefix, tmp_path):
    run = prepare("backfill")
    (tmp_path / "pipeline.yaml").write_text(PIPELINE)
    leader, standby = leader_and_standby(direct, etcd, prefix)
    worker(proxied, standby.address)
    run.table = S3Table(proxy.store, f"{prefix}/backfill/silver")
    run.hold = proxy.hold("PUT", run.table.prefix + ONE_PARTITION)
    flags = ["--full-refresh", "--set", "dredge.taskSize=4000", "--coordinator", standby.address]
    run.client = run.dredge.start("backfill", tmp_path / "pipeline.yaml", *flags)
    finished = run.finished_tasks()
    kill_with_lease(leader, etcd, prefix)
    run.hold.release()
    results = finish(run.client).rows
    assert [(result["name"], result["version"]) for result in results] == [("bronze", 0), ("silver", 0), ("gold", 0)]
    assert results[1]["tasks_reused"] >= finished
    assert [S3Table(proxy.store, f"{prefix}/backfill/{name}").versions() for name in ["bronze", "silver", "gold"]] == [[0]] * 3
    assert run.dredge.sql("SELECT * FROM gold").rows == [{"n": ROWS, "total": sum(range(ROWS))}]


def test_a_job_without_an_id_leaves_no_more_in_its_table_than_without_etcd(dredge, table, etcd, prefix):
    url = coordinator(dredge, "--etcd", etcd, "--etcd-prefix", prefix).address
    worker(dredge, url)
    client = dredge.using(DREDGE_COORDINATOR=url)
    client.sql("CREATE TABLE t AS SELECT 1 AS n")
    assert client.sql("DELETE FROM t WHERE n = 2").row["version"] is None
    assert (table.versions(), table.actions(0, "txn"), table.journal()) == ([0], [], [])
    assert "1 MiB" in client.run("sql", stdin="SELECT 1" + " " * (1 << 20), code=2).stderr
