"""The coordinator's `--http`: probes, metrics, the JSON API and the dashboard. The screenshots stay in pytest's folder."""

import json
import secrets

import pytest

from harness import web
from harness.binary import finish, wait_until
from harness.cluster import coordinator, worker
from harness.proxy import DATA_FILE, refuse

TABLE = "CREATE TABLE t PARTITIONED BY (p) AS SELECT id, id % 12 AS p, 'old' AS v FROM range(1200)"
MARKUP = "<img src=x onerror=alert(1)>"
PIPELINE = """
warehouse: lake
tables:
  bronze:
    from: {path: landing, format: json}
  silver:
    sql: SELECT id, amount FROM bronze
    expect:
      - {name: positive, check: amount > 0, on_fail: quarantine}
  gold:
    sql: SELECT sum(amount) AS total FROM silver WHERE id IN (SELECT id FROM bronze)
"""
LINES_CROSS_NO_BOX = """[...document.querySelectorAll('#graph path')].every((line) => {
  const { x, y } = line.getPointAtLength(line.getTotalLength() / 2).matrixTransform(line.getScreenCTM());
  const boxes = [...document.querySelectorAll('#graph rect')].map((box) => box.getBoundingClientRect());
  return boxes.every((box) => x < box.left || x > box.right || y < box.top || y > box.bottom);
})"""


def serve(dredge, *flags):
    """Returns the coordinator, and the URL of its `--http`."""
    server = coordinator(dredge, "--http", "127.0.0.1:0", *flags)
    return server, server.logs(r"dashboard on (\S+)\n")[0]


@pytest.fixture
def page(tmp_path):
    with web.browser(tmp_path) as page:
        yield page
        assert not page.exceptions


def test_a_job_shows_in_the_api_the_metrics_and_the_workers_log(dredge):
    dredge.sql(TABLE)
    server, url = serve(dredge)
    assert [web.get(url + path).status for path in ["/healthz", "/readyz", "/api/v1/jobs/nightly"]] == [200, 200, 404]
    client = dredge.start("sql", "UPDATE t\nSET v = 'new'", "--job-id", "nightly", "--coordinator", server.address)
    wait_until(lambda: web.metrics(url)['dredge_jobs{state="queued"}'] == 1, client)
    assert web.metrics(url).items() >= {"dredge_task_backlog": 1, "dredge_workers": 0, "dredge_leader": 1}.items()
    (queued,) = web.get(f"{url}/api/v1/jobs").json["jobs"]
    assert queued.items() >= {"job_id": "nightly", "state": "queued", "exit_code": None}.items()

    with open(dredge.home / "worker.log", "w") as log:
        dredge.start("worker", "--coordinator", server.address, "--log-format", "json", "--spill-dir", dredge.home, stderr=log)
    printed = finish(client).row
    job = web.get(f"{url}/api/v1/jobs/nightly").json
    assert job.items() >= {"state": "succeeded", "exit_code": 0, "command": "UPDATE t\nSET v = 'new'", "results": [printed]}.items()
    done = [attempt for attempt in job["attempts"] if attempt["ended_at_ms"] and not attempt["error"]]
    assert len(done) >= printed["tasks"] > 0
    expected = {"dredge_task_backlog": 0, 'dredge_jobs_ended_total{state="succeeded"}': 1}
    assert web.metrics(url).items() >= (expected | {'dredge_task_attempts_total{result="succeeded"}': len(done)}).items()
    lines = [json.loads(line) for line in (dredge.home / "worker.log").read_text().splitlines()]
    logged = {(line["job_id"], line["stage_task"]) for line in lines if line["message"] == "attempt done"}
    assert logged >= {("nightly", attempt["stage_task"]) for attempt in done}


def test_without_a_token_it_keeps_to_loopback(dredge):
    assert "DREDGE_HTTP_TOKEN" in dredge.run("coordinator", "--listen", "127.0.0.1:0", "--http", "0.0.0.0:0", "--insecure", code=2).stderr
    _, url = serve(dredge)
    statuses = [
        web.get(f"{url}/api/v1/jobs", Host=host).status for host in ["localhost:1", "[::1]", "example.test", "127.0.0.1.example.test"]
    ]
    assert statuses == [200, 200, 403, 403]
    for method, path, status in [("DELETE", "jobs/any", 405), ("GET", "job", 404)]:
        refused = web.get(f"{url}/api/v1/{path}", method=method)
        assert refused.status == status and refused.json["error"]


def test_a_token_guards_all_but_the_probes_and_the_empty_page(dredge):
    assert (
        "at least 16"
        in dredge.run("coordinator", "--listen", "127.0.0.1:0", "--http", "127.0.0.1:0", "--http-token", "short", code=2).stderr
    )
    token = secrets.token_hex(16)
    guarded = dredge.using(DREDGE_HTTP_TOKEN=f"{token}\n")
    assert token not in guarded.run("coordinator", "--help").stdout
    _, url = serve(guarded)
    assert [web.get(url + path).status for path in ["/", "/healthz", "/readyz"]] == [200] * 3
    for path, status in [("/metrics", 200), ("/api/v1/cluster", 200), ("/api/v1/jobs", 200), ("/api/v1/jobs/any", 404)]:
        assert [web.get(url + path, given).status for given in [None, token[:-1], token]] == [401, 401, status]


def test_the_dashboard_follows_a_job_through_a_retry(direct, proxied, proxy, page, tmp_path):
    direct.sql(TABLE)
    token = secrets.token_hex(16)
    server, url = serve(direct.using(DREDGE_HTTP_TOKEN=token))
    for _ in range(2):
        worker(proxied.using(DREDGE_STORAGE_RETRIES=0), server.address, slots=2)
    client = direct.using(DREDGE_COORDINATOR=server.address)
    client.sql(f"SELECT * FROM `{MARKUP}`", "--job-id", "mistake", code=2)
    hold = proxy.hold("PUT", r"p(=|%3D)7/part-")
    proxy.on("PUT", DATA_FILE, refuse(500, "InternalError"), lambda number: number == 2)
    job = client.start("sql", f"UPDATE t SET v = '{MARKUP}'", "--job-id", "team:nightly@2030")
    hold.wait(job)

    page.open(url)
    for given, selector, text in [("wrong", "#notice", "not the token"), (token, "#queue", "running")]:
        page.shows("#login")
        page.type("#token", given)
        page.click("#login button")
        page.shows(selector, text)
    page.shows("#queue progress")
    page.shows("#finished .code", MARKUP)
    page.shows("#finished .long.failed", MARKUP)
    assert len(page.texts("#workers progress")) == 2 and page.evaluate("document.images.length") == 0
    page.photograph(tmp_path / "cluster.png")

    page.click("#queue a")
    page.shows("#job pre", MARKUP)
    for state in ["running", "failed", "retried", "succeeded"]:
        page.shows(f"#timeline .attempt.{state}")
    page.shows("#failures", "InternalError")
    page.photograph(tmp_path / "job.png")
    hold.release()
    finish(job)
    page.shows("#results td", "1,200")
    page.shows("#job .state", "succeeded")
    assert page.evaluate("document.images.length") == 0

    server.process.kill()
    page.shows("#notice", "Lost contact")


def test_the_dashboard_draws_a_pipeline(dredge, page, tmp_path):
    (dredge.home / "landing").mkdir()
    (dredge.home / "landing" / "a.json").write_text('{"id": 1, "amount": 5}\n{"id": 2, "amount": -5}\n')
    (dredge.home / "pipeline.yaml").write_text(PIPELINE)
    server, url = serve(dredge)
    client = dredge.start("backfill", "pipeline.yaml", "--job-id", "load", "--coordinator", server.address)
    page.open(f"{url}/#load")
    page.shows("#graph g.waiting", "gold")
    worker(dredge, server.address)
    finish(client)
    page.shows("#graph g.succeeded", "gold")
    assert sorted(page.texts("#graph .name")) == ["bronze", "gold", "silver", "silver_quarantine"]
    assert page.evaluate("document.querySelectorAll('#graph path').length") == 4
    assert page.evaluate(LINES_CROSS_NO_BOX)
    page.photograph(tmp_path / "pipeline.png")

    (dredge.home / "landing" / "b.json").write_text('{"id": 3, "amount": -1}\n')
    (dredge.home / "pipeline.yaml").write_text(PIPELINE.replace("quarantine", "fail"))
    dredge.run("backfill", "pipeline.yaml", "--job-id", "strict", "--coordinator", server.address, code=4)
    page.open(f"{url}/#strict")
    page.shows("#graph g.failed", "silver")
    assert (page.texts("#graph .succeeded .name"), page.texts("#graph .waiting .name")) == (["bronze"], ["gold"])
    page.photograph(tmp_path / "failed.png")
