//! A coordinator and workers, as separate processes on loopback.

use crate::sandbox::Sandbox;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Output, Stdio};
use std::time::Duration;

/// Killed when dropped.
pub struct Process(Child);

impl Drop for Process {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

impl Process {
    /// Starts a server, and returns the first line that it logs.
    fn serve(arguments: &[&str]) -> (Self, String) {
        let mut child = dredge(arguments).stderr(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(child.stderr.take().unwrap()).lines();
        let first = lines.next().unwrap().unwrap();
        std::thread::spawn(move || lines.map_while(Result::ok).for_each(|line| println!("{line}")));
        (Self(child), first)
    }

    pub fn signal(&self, signal: i32) {
        // SAFETY: the process is our own child, and has not been waited for.
        assert_eq!(unsafe { libc::kill(self.0.id() as i32, signal) }, 0);
    }
}

fn dredge(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_dredge"));
    command.args(arguments).args(["--threads", "1"]).stdin(Stdio::null());
    command
}

pub struct Cluster {
    pub url: String,
    coordinator: Process,
    pub workers: Vec<Process>,
    pub spill: tempfile::TempDir,
}

impl Cluster {
    pub fn start(workers: usize, flags: &[&str]) -> Self {
        let (coordinator, line) = Process::serve(&[&["coordinator", "--listen", "127.0.0.1:0"], flags].concat());
        let url = line.strip_prefix("listening on ").expect(&line).into();
        let mut cluster = Self { url, coordinator, workers: Vec::new(), spill: tempfile::tempdir().unwrap() };
        (0..workers).for_each(|_| cluster.add_worker());
        cluster
    }

    fn add_worker(&mut self) {
        self.add_worker_with(&["--slots", "1"]);
    }

    pub fn add_worker_with(&mut self, flags: &[&str]) {
        let own = ["worker", "--coordinator", &self.url, "--spill-dir", self.spill.path().to_str().unwrap()];
        let (worker, line) = Process::serve(&[&own, flags].concat());
        assert!(line.starts_with("joined"), "{line}");
        self.workers.push(worker);
    }

    pub fn spawn(&self, sandbox: &Sandbox, arguments: &[&str]) -> Child {
        let mut command = dredge(arguments);
        command.args([
            "--coordinator",
            &self.url,
            "--format",
            "json",
            "--warehouse",
            &sandbox.session.options.warehouse,
        ]);
        command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    }

    pub fn run(&self, sandbox: &Sandbox, arguments: &[&str]) -> Ended {
        self.spawn(sandbox, arguments).into()
    }
}

#[derive(Debug)]
pub struct Ended {
    pub code: Option<i32>,
    pub rows: Vec<serde_json::Value>,
    pub errors: String,
}

impl From<Child> for Ended {
    fn from(child: Child) -> Self {
        let Output { status, stdout, stderr } = child.wait_with_output().unwrap();
        let rows = serde_json::Deserializer::from_slice(&stdout).into_iter().map(Result::unwrap).collect();
        Self { code: status.code(), rows, errors: String::from_utf8(stderr).unwrap() }
    }
}

const ROWS: &str = "SELECT id, id % 96 AS p, 0 AS n, xxhash64(id) AS noise FROM range(48000)";
const FINGERPRINT: &str = "SELECT count(*), sum(id), sum(n) FROM t";
/// Each has 96 tasks. With them is the fingerprint afterwards.
const JOBS: [(&str, &str); 3] = [
    (
        "MERGE INTO t USING range(0, 48000, 7) s ON t.id = s.id WHEN MATCHED THEN UPDATE SET n = n + 1",
        "48000 1151976000 6858",
    ),
    ("OPTIMIZE t ZORDER BY (noise)", "48000 1151976000 0"),
    ("SET dredge.taskSize = 4000; INSERT INTO t SELECT id, 0, 1, 0 FROM range(48000)", "96000 2303952000 48000"),
];

fn loaded() -> Sandbox {
    let mut sandbox = Sandbox::on_disk();
    sandbox.job(&format!("CREATE TABLE t PARTITIONED BY (p) AS {ROWS}"));
    sandbox
}

/// Starts a job, and waits until its journal holds an outcome: the third record.
fn underway(cluster: &Cluster, sandbox: &Sandbox, sql: &str) -> Child {
    let mut client = cluster.spawn(sandbox, &["sql", sql, "--job-id", "j"]);
    while sandbox.root("t").join("_dredge/jobs/j/1/0000000002.json").stat().unwrap().is_none() {
        assert_eq!(client.try_wait().unwrap(), None, "{sql} ended before it could be disturbed");
        std::thread::sleep(Duration::from_millis(2));
    }
    client
}

#[track_caller]
fn assert_applied_once(sandbox: &mut Sandbox, ended: &Ended, fingerprint: &str) {
    assert_eq!(ended.code, Some(0), "{ended:?}");
    assert_eq!((sandbox.snapshot("t").version, sandbox.rows(FINGERPRINT)), (1, vec![fingerprint.into()]));
}

#[test]
fn a_job_survives_a_worker_that_is_stopped_killed_or_frozen() {
    std::thread::scope(|scope| {
        for (sql, fingerprint) in JOBS {
            scope.spawn(move || {
                for signal in [libc::SIGTERM, libc::SIGKILL, libc::SIGSTOP] {
                    println!("signal {signal} during {sql}");
                    let (mut sandbox, mut cluster) = (loaded(), Cluster::start(1, &[]));
                    let client = underway(&cluster, &sandbox, sql);
                    cluster.workers[0].signal(signal);
                    cluster.add_worker();
                    assert_applied_once(&mut sandbox, &client.into(), fingerprint);
                }
            });
        }
    });
}

#[test]
fn a_job_whose_coordinator_died_resumes_on_another() {
    for (sql, fingerprint) in JOBS {
        let (mut sandbox, cluster) = (loaded(), Cluster::start(1, &[]));
        let client = underway(&cluster, &sandbox, sql);
        cluster.coordinator.signal(libc::SIGKILL);
        let lost = Ended::from(client);
        assert!(lost.code == Some(6) && lost.errors.contains("--job-id j"), "{lost:?}");
        let resumed = Cluster::start(2, &[]).run(&sandbox, &["sql", sql, "--job-id", "j"]);
        assert_applied_once(&mut sandbox, &resumed, fingerprint);
        assert!(resumed.rows[0]["tasks_reused"].as_u64() > Some(0), "{resumed:?}");
    }
}

#[test]
fn jobs_on_one_table_take_turns_and_can_be_watched_and_cancelled() {
    let (mut sandbox, mut cluster) = (loaded(), Cluster::start(0, &[]));
    let submit = |id| {
        cluster.spawn(
            &sandbox,
            &["sql", "UPDATE t SET n = n + 1 WHERE p < 16", "--job-id", id, "--set", "dredge.conflictRetries=0"],
        )
    };
    let [first, second, unwanted] = ["a", "b", "c"].map(submit);
    while cluster.run(&sandbox, &["jobs", "list"]).rows.iter().filter(|job| job["state"] == "queued").count() < 3 {}
    cluster.run(&sandbox, &["jobs", "cancel", "c"]);
    assert_eq!(Ended::from(unwanted).code, Some(143));
    cluster.add_worker();
    assert_eq!([first, second].map(|client| Ended::from(client).code), [Some(0); 2]);
    assert_eq!(sandbox.rows("SELECT sum(n) FROM t"), ["16000"]);
    assert_eq!(cluster.run(&sandbox, &["jobs", "watch", "a"]).rows[0]["num_updated_rows"], 8000);
    assert_eq!(cluster.run(&sandbox, &["jobs", "show", "c"]).rows[0]["state"], "cancelled");
    assert_eq!(cluster.run(&sandbox, &["jobs", "show", "d"]).code, Some(2));
}

#[test]
fn a_task_that_always_fails_ends_the_job_with_its_cause() {
    let (sandbox, cluster) = (loaded(), Cluster::start(1, &[]));
    let file = sandbox.root("t").join(&sandbox.snapshot("t").files[0].path);
    file.put("damaged".into()).unwrap();
    let ended = cluster.run(&sandbox, &["optimize", "t", "--zorder-by", "id"]);
    assert!(ended.code == Some(1) && ended.errors.contains(&file.to_string()), "{ended:?}");
    assert_eq!(sandbox.snapshot("t").version, 0);
}

#[test]
fn a_large_cluster_gets_its_tasks_in_series_that_fail_as_one() {
    let (mut sandbox, mut cluster) = (Sandbox::on_disk(), Cluster::start(0, &[]));
    cluster.add_worker_with(&["--slots", "256"]);
    sandbox.job("CREATE TABLE t PARTITIONED BY (p) AS SELECT id, id % 600 AS p, 0 AS n FROM range(1200)");
    // The first series is tasks 0 and 1. Every file is read only by its task.
    let files = sandbox.snapshot("t").files.clone();
    let stored = |sandbox: &Sandbox| {
        sandbox.root("t").list("").unwrap().iter().filter(|file| file.name.ends_with(".parquet")).count()
    };
    let zorder = ["optimize", "t", "--zorder-by", "id"];
    let damaged = sandbox.root("t").join(&files.iter().find(|add| add.path.starts_with("p=1/")).unwrap().path);
    let whole = damaged.read().unwrap();
    damaged.put("damaged".into()).unwrap();
    assert_eq!((cluster.run(&sandbox, &zorder).code, stored(&sandbox)), (Some(1), 600));
    damaged.put(whole).unwrap();
    let ended = cluster.run(&sandbox, &zorder);
    assert_applied_once(&mut sandbox, &ended, "1200 719400 0");
    assert_eq!((&ended.rows[0]["tasks"], stored(&sandbox)), (&600.into(), 1200));
}

#[test]
fn a_task_that_never_ends_times_out() {
    let endless = "SELECT count(*) FROM range(9000000000000000) WHERE xxhash64(id) = 0";
    let ended = Cluster::start(1, &["--task-timeout", "1"]).run(&Sandbox::on_disk(), &["sql", endless]);
    assert!(ended.code == Some(1) && ended.errors.contains("--task-timeout"), "{ended:?}");
}

#[test]
fn a_cluster_stays_on_loopback_and_within_its_paths() {
    let exposed = dredge(&["coordinator", "--listen", "0.0.0.0:0"]).output().unwrap();
    assert!(exposed.status.code() == Some(2) && String::from_utf8_lossy(&exposed.stderr).contains("--insecure"));
    let (sandbox, other) = (loaded(), loaded());
    let cluster = Cluster::start(1, &["--allow-path", &sandbox.session.options.warehouse]);
    assert_eq!(cluster.run(&sandbox, &["sql", "SELECT count(*) AS n FROM t"]).rows[0]["n"], 48000);
    let refused = cluster.run(&sandbox, &["sql", &format!("INSERT INTO t SELECT * FROM delta.`{}`", other.root("t"))]);
    assert!(refused.code == Some(2) && refused.errors.contains("--allow-path"), "{refused:?}");
}

#[test]
fn the_api_refuses_another_release_and_an_oversized_request() {
    use dredge_proto::api::{
        HeartbeatRequest, SubmitRequest, jobs_client::JobsClient, submit_request, workers_client::WorkersClient,
    };
    let cluster = Cluster::start(0, &[]);
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let channel = dredge_common::network::channel(&cluster.url).unwrap();
        let skewed = WorkersClient::new(channel.clone())
            .heartbeat(HeartbeatRequest { version: "0.0.1".into(), ..Default::default() })
            .await;
        assert!(skewed.unwrap_err().message().contains("same release"));
        let huge =
            SubmitRequest { command: Some(submit_request::Command::Sql(" ".repeat(5 << 20))), ..Default::default() };
        assert!(JobsClient::new(channel).submit(huge).await.unwrap_err().message().contains("too large"));
    });
}

#[test]
fn the_api_refuses_what_is_malformed_or_would_bypass_it_and_stays_healthy() {
    use ballista_core::serde::protobuf::{
        ExecuteQueryParams, PollWorkParams, scheduler_grpc_client::SchedulerGrpcClient,
    };
    use dredge_proto::api::{SubmitRequest, jobs_client::JobsClient};
    use std::io::{Read, Write};
    use tonic::Code;
    use tonic_health::pb::{HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient};
    let cluster = Cluster::start(0, &[]);
    let mut socket = std::net::TcpStream::connect(cluster.url.trim_start_matches("http://")).unwrap();
    socket.write_all(&[0xff; 64]).unwrap();
    // It ends, with or without an error, only if the coordinator hangs up.
    let _ = socket.read_to_end(&mut Vec::new());
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let channel = dredge_common::network::channel(&cluster.url).unwrap();
        let empty = JobsClient::new(channel.clone()).submit(SubmitRequest::default()).await;
        assert_eq!(empty.unwrap_err().code(), Code::InvalidArgument);
        let mut ballista = SchedulerGrpcClient::new(channel.clone());
        assert_eq!(ballista.poll_work(PollWorkParams::default()).await.unwrap_err().code(), Code::InvalidArgument);
        assert_eq!(
            ballista.execute_query(ExecuteQueryParams::default()).await.unwrap_err().code(),
            Code::Unimplemented
        );
        for service in ["", "dredge.v1.Jobs"] {
            let health = HealthClient::new(channel.clone()).check(HealthCheckRequest { service: service.into() }).await;
            assert_eq!(health.unwrap().get_ref().status(), ServingStatus::Serving);
        }
    });
}

#[test]
fn a_request_that_is_sent_again_with_its_key_runs_once() {
    use dredge_proto::api::{SubmitRequest, jobs_client::JobsClient, submit_request};
    let (mut sandbox, cluster) = (Sandbox::on_disk(), Cluster::start(1, &[]));
    sandbox.job("CREATE TABLE t (n INT)");
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let ids = ["a", "a", "b"].map(|key| {
        let mut request = tonic::Request::new(SubmitRequest {
            command: Some(submit_request::Command::Sql("INSERT INTO t VALUES (1)".into())),
            warehouse: sandbox.session.options.warehouse.clone(),
            ..Default::default()
        });
        request.metadata_mut().insert("idempotency-key", key.parse().unwrap());
        let submit =
            async { JobsClient::new(dredge_common::network::channel(&cluster.url).unwrap()).submit(request).await };
        let id = runtime.block_on(submit).unwrap().into_inner().id;
        assert_eq!(cluster.run(&sandbox, &["jobs", "watch", &id]).code, Some(0));
        id
    });
    assert!(ids[0] == ids[1] && ids[1] != ids[2], "{ids:?}");
    assert_eq!(sandbox.rows("SELECT count(*) FROM t"), ["2"]);
}
