"""`deploy/`: Kubernetes makes pods of the manifests and the chart, and their containers' commands run as processes."""

import json
import re
import secrets
import signal
import subprocess
from pathlib import Path

import pytest

from harness import servers, web
from harness.binary import wait_until
from harness.certificates import Authority
from harness.containers import Container, Pod, new_address
from harness.kubernetes import control_plane, program
from harness.table import S3Table

DEPLOY = Path(__file__).parents[2] / "deploy"
CHART = DEPLOY / "helm" / "dredge"
JOB = "zorder-orders-2030-01"
ORDERS = "CREATE TABLE orders PARTITIONED BY (p) AS SELECT id % 4 AS p, id % 97 AS customer, id % 31 AS day FROM range(4000)"
ONE_PARTITION = r"orders/p(=|%3D)3/part-"


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with servers.etcd(tmp_path_factory.mktemp("etcd")) as etcd, control_plane(tmp_path_factory.mktemp("plane"), etcd) as plane:
        yield plane


@pytest.fixture
def s3(tmp_path_factory):
    """The manifests name the whole bucket, so each test has a server of its own."""
    with servers.minio(tmp_path_factory.mktemp("minio")) as store:
        yield store


@pytest.fixture
def kubernetes(plane, s3, proxy):
    kubernetes = plane.new_namespace()
    kubernetes.add_secret("dredge-storage", s3.variables | {"AWS_ENDPOINT_URL": proxy.endpoint})
    return kubernetes


@pytest.fixture
def lake(dredge, s3):
    return dredge.using("s3://lake", **s3.variables)


def start_job_pod(dredge, kubernetes, job):
    (pod,) = kubernetes.new_pods(f"batch.kubernetes.io/job-name={job}", 1)
    return Pod(dredge, kubernetes, pod)


def end(kubernetes, pod, code):
    """A container engine reports a death by signal N as 128 + N."""
    assert pod.exit_code() == code, pod.log.read_text()
    kubernetes.report_exit(pod.pod, code if code >= 0 else 128 - code)


def test_a_jobs_next_pod_resumes_it(dredge, kubernetes, lake, s3, proxy):
    lake.sql(ORDERS)
    table, hold = S3Table(s3, "orders"), proxy.hold("PUT", ONE_PARTITION)
    kubernetes.kubectl("apply", "--filename", DEPLOY / "kubernetes" / "job.yaml")
    first = start_job_pod(dredge, kubernetes, JOB)
    hold.wait(first.process)
    wait_until(lambda: table.has_finished_task(JOB), first.process)
    first.process.kill()
    end(kubernetes, first, -signal.SIGKILL)
    proxy.mend()

    second = start_job_pod(dredge, kubernetes, JOB)
    end(kubernetes, second, 0)
    kubernetes.job_end(JOB, "Complete")
    result = json.loads(second.output.read_text())
    assert result["job_id"] == JOB and 0 < result["tasks_reused"] < result["tasks"]
    assert table.versions() == [0, 1] and table.rows().num_rows == 4000


def test_a_job_that_no_retry_can_mend_stops_at_once(dredge, kubernetes):
    kubernetes.kubectl("apply", "--filename", DEPLOY / "kubernetes" / "job.yaml")
    end(kubernetes, start_job_pod(dredge, kubernetes, JOB), 2)
    assert kubernetes.job_end(JOB, "Failed") == "PodFailurePolicy"
    assert len(kubernetes.get("pods")["items"]) == 1


def test_the_cron_job_maintains_the_lake(dredge, kubernetes, lake, s3):
    lake.sql("CREATE TABLE db.t AS SELECT 1 AS id; INSERT INTO db.t VALUES (2); INSERT INTO db.t VALUES (3)")
    kubernetes.kubectl("apply", "--filename", DEPLOY / "kubernetes" / "maintain.yaml")
    kubernetes.kubectl("create", "job", "tonight", "--from", "cronjob/dredge-maintain")
    end(kubernetes, start_job_pod(dredge, kubernetes, "tonight"), 0)
    assert S3Table(s3, "db/t").info(3)["operation"] == "OPTIMIZE"


def install(kubernetes, folder, values):
    """Returns the token. Pods share this machine, so each listens on its own address alone."""
    token = secrets.token_hex(16)
    kubernetes.add_secret("dredge-http", {"token": token})
    values |= {"listenHost": "$(POD_IP)", "envFrom": [{"secretRef": {"name": "dredge-storage"}}], "allowPaths": ["s3://lake"]}
    (folder / "values.json").write_text(json.dumps(values))
    kubernetes.call("helm", "install", "dredge", CHART, "--values", folder / "values.json")
    return token


def start_coordinators(dredge, kubernetes, count):
    """Those that the service selects."""
    service = kubernetes.get("service", "dredge")["spec"]
    pods = []
    for pod in kubernetes.new_pods(",".join(f"{name}={value}" for name, value in service["selector"].items()), count):
        pods.append(Pod(dredge, kubernetes, pod))
        pods[-1].await_probes("dashboard on")
        assert all(pods[-1].port(port["targetPort"]) == port["port"] for port in service["ports"])
    return pods


def start_workers(dredge, kubernetes, count, coordinator):
    hosts = {f"dredge.{kubernetes.namespace}.svc": coordinator.address}
    pods = [Pod(dredge, kubernetes, pod, hosts) for pod in kubernetes.new_pods("app.kubernetes.io/component=worker", count)]
    for pod in pods:
        pod.await_probes("joined")
    return pods


def test_the_chart_runs_a_plain_cluster(dredge, kubernetes, lake, tmp_path):
    limited = {"requests": {"cpu": "500m", "memory": "1Gi"}, "limits": {"memory": "1Gi"}}
    token = install(kubernetes, tmp_path, {"insecure": True, "worker": {"resources": limited}})
    (coordinator,) = start_coordinators(dredge, kubernetes, 1)
    workers = start_workers(dredge, kubernetes, 2, coordinator)
    client = dredge.using("s3://lake", DREDGE_COORDINATOR=f"http://{coordinator.address}:7878")
    client.sql(ORDERS)
    assert lake.sql("SELECT count(*) AS n FROM orders").row == {"n": 4000}
    assert "--allow-path" in client.sql(f"CREATE TABLE delta.`{tmp_path}/t` AS SELECT 1 AS n", code=2).stderr
    joined = web.get(f"http://{coordinator.address}:8080/api/v1/cluster", token).json["workers"]
    assert [(worker["memory_bytes"], worker["slots"]) for worker in joined] == [(768 << 20, 2)] * 2
    assert all(list(worker.spill.glob("dredge-shuffle-*")) for worker in workers)
    for pod in [*workers, coordinator]:
        pod.process.terminate()
        assert pod.exit_code() == 0


def test_the_chart_runs_a_cluster_with_tls_and_etcd_that_outlives_its_leader(dredge, kubernetes, lake, s3, proxy, tmp_path):
    authority = Authority(tmp_path)
    own, etcds = authority.issue("dredge", "DNS:dredge"), authority.issue("etcd")
    for name, files in [("dredge-tls", own), ("etcd-tls", etcds)]:
        kubernetes.add_secret(name, {"tls.crt": files.cert.read_text(), "tls.key": files.key.read_text(), "ca.crt": files.ca.read_text()})
    role = {"eks.amazonaws.com/role-arn": "arn:aws:iam::000000000000:role/dredge"}
    spot = {"nodeSelector": {"capacity": "spot"}, "tolerations": [{"key": "spot", "operator": "Exists"}]}
    values = {"tls": {"secretName": "dredge-tls"}, "serviceAccount": {"annotations": role}, "podLabels": {"identity": True}}
    values["worker"] = spot | {"autoscaling": {"enabled": True}, "spill": {"storageClass": "fast"}}
    # No load on the machine can then depose the leader.
    values["env"] = [{"name": "DREDGE_LEASE", "value": "600"}]
    with servers.etcd(tmp_path, etcds) as etcd:
        token = install(kubernetes, tmp_path, values | {"etcd": {"urls": [etcd], "secretName": "etcd-tls"}})
        leader, standby = start_coordinators(dredge, kubernetes, 2)
        (worker,) = start_workers(dredge, kubernetes, 1, standby)
        spec = worker.pod["spec"]
        assert kubernetes.get("serviceaccount", spec["serviceAccountName"])["metadata"]["annotations"].items() >= role.items()
        assert spec["nodeSelector"] == spot["nodeSelector"] and spot["tolerations"][0] in spec["tolerations"]
        budgets = [budget["spec"]["selector"]["matchLabels"].items() for budget in kubernetes.get("poddisruptionbudgets")["items"]]
        assert all(sum(pod.pod["metadata"]["labels"].items() >= labels for labels in budgets) == 1 for pod in [leader, worker])

        lake.sql(ORDERS)
        hold = proxy.hold("PUT", ONE_PARTITION)
        client = dredge.using("s3://lake", DREDGE_COORDINATOR=f"https://{standby.address}:7878", DREDGE_TLS_NAME="dredge", **own.variables)
        job = client.start("optimize", "orders", "--zorder-by", "customer")
        hold.wait(job)
        scaler = kubernetes.get("horizontalpodautoscaler", "dredge-worker")["spec"]
        assert kubernetes.get("deployment", scaler["scaleTargetRef"]["name"])
        assert web.metrics(f"http://{leader.address}:8080", token)[scaler["metrics"][0]["external"]["metric"]["name"]] >= 1
        assert web.metrics(f"http://{standby.address}:8080", token)["dredge_leader"] == 0
        refused = web.get(f"http://{standby.address}:8080/api/v1/jobs", token)
        assert refused.status == 503 and leader.address in refused.json["error"]

        leader.process.terminate()
        hold.release()
        assert leader.exit_code() == 0
        # The job may have ended under either.
        job.communicate(timeout=180)
        assert job.returncode == 0 and S3Table(s3, "orders").versions() == [0, 1]
        wait_until(lambda: web.get(f"http://{standby.address}:8080/readyz").text == "leading\n", standby.process)
        assert client.sql("SELECT count(*) AS n FROM orders").row == {"n": 4000}


@pytest.mark.parametrize(
    ("values", "advice"), [("insecure=false", "tls.secretName"), ("insecure=true,coordinator.replicas=2", "etcd.urls")]
)
def test_the_chart_refuses_an_unsafe_cluster(plane, values, advice):
    ended = plane.call("helm", "template", CHART, "--set", values, check=False)
    assert ended.returncode != 0 and advice in ended.stderr


def test_the_compose_files_services_make_a_cluster(dredge):
    token = secrets.token_hex(16)
    command = [program("docker-compose"), "--file", DEPLOY / "compose.yaml", "--profile", "client", "config", "--format", "json"]
    variables = {"HOME": dredge.home, "S3_SECRET": secrets.token_hex(16), "DREDGE_HTTP_TOKEN": token}
    services = json.loads(subprocess.check_output(command, env=variables))["services"]
    hosts = {name: new_address() for name in services}

    def start(name, *arguments):
        service = services[name]
        words = [*(service["entrypoint"] or [dredge.binary]), *(service["command"] or arguments)]
        volumes = {volume["target"]: dredge.home / volume["source"] for volume in service.get("volumes", [])}
        return Container(dredge, words, service["environment"], volumes, hosts)

    minio = start("minio")
    minio.logs(hosts["minio"])
    wait_until(lambda: servers.answers(f"http://{hosts['minio']}:9000/minio/health/cluster"), minio.process)
    start("coordinator").logs("dashboard on")
    for worker in ["worker-1", "worker-2"]:
        start(worker).logs("joined")
    client = start("client", "sql", "CREATE TABLE t AS SELECT * FROM range(1000); SELECT sum(id) FROM t")
    assert client.exit_code() == 0 and "499500" in client.output.read_text(), client.log.read_text()
    (published,) = services["coordinator"]["ports"]
    assert web.metrics(f"http://{hosts['coordinator']}:{published['target']}", token)["dredge_workers"] == 2


def test_the_image_would_hold_what_the_binary_and_the_manifests_expect(dredge):
    dynamic = subprocess.check_output(["readelf", "--dynamic", dredge.binary], text=True)
    needed = set(re.findall(r"\(NEEDED\).*\[(?!ld-linux)(.*)\]", dynamic))
    assert "libc.so.6" in needed and needed <= {"libc.so.6", "libm.so.6", "libgcc_s.so.1"}
    version = dredge.run("--version").stdout.split()[1]
    assert f"appVersion: {version}\n" in (CHART / "Chart.yaml").read_text()
    assert all(f"image: dredge:{version}\n" in manifest.read_text() for manifest in (DEPLOY / "kubernetes").iterdir())
    rust = re.search(r'rust-version = "(.*)"', (DEPLOY.parent / "Cargo.toml").read_text())[1]
    assert f"FROM rust:{rust}-" in (DEPLOY / "Dockerfile").read_text()
