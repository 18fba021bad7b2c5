//! The command itself: the examples, a continuous run, and a run on a cluster.

use crate::cluster::Cluster;
use crate::sandbox::Sandbox;
use serde_json::Value;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

const DREDGE: &str = env!("CARGO_BIN_EXE_dredge");

const MEDALLION: &str = "
warehouse: lake
tables:
  bronze:
    from: {path: landing, format: json}
  silver:
    sql: SELECT id, CAST(at AS DATE) AS day, amount FROM bronze
    partition_by: [day]
    expect:
      - {name: positive, check: amount > 0, on_fail: quarantine}
  accounts:
    apply_changes: {from: bronze, keys: [id], sequence_by: at, delete_when: op = 'D'}
  gold:
    sql: SELECT day, sum(amount) AS total FROM silver GROUP BY day
    zorder_by: [day]
";

/// A folder with a pipeline file. Commands start elsewhere, since paths are relative to the file.
struct Project {
    folder: tempfile::TempDir,
    lake: Sandbox,
}

/// Killed when dropped.
struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

impl Project {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("p.yaml"), MEDALLION).unwrap();
        std::fs::create_dir(folder.path().join("landing")).unwrap();
        Self { lake: Sandbox::at(folder.path().join("lake").to_str().unwrap()), folder }
    }

    fn land(&self, id: u32, day: u32, amount: i32) {
        let staged = self.folder.path().join("staged");
        let row = format!(r#"{{"id": {id}, "at": "2030-01-0{day} 10:00:00", "amount": {amount}, "op": "U"}}"#);
        std::fs::write(&staged, row).unwrap();
        std::fs::rename(staged, self.folder.path().join(format!("landing/{id}.json"))).unwrap();
    }

    fn command(&self, flags: &[&str]) -> Command {
        let mut command = Command::new(DREDGE);
        command.arg("backfill").arg(self.folder.path().join("p.yaml")).args(flags).stdin(Stdio::null());
        command
    }

    #[track_caller]
    fn print(&self, flags: &[&str]) -> String {
        let output = self.command(flags).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    /// `table=refresh` for the jobs that committed, sorted, less those that only rearranged files.
    #[track_caller]
    fn commits(&self, flags: &[&str]) -> String {
        let printed = self.print(&[flags, &["--format", "json"]].concat());
        let rows = printed.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        let rows = rows.filter(|row| !row["version"].is_null() && row["refresh"] != "layout");
        let mut ways: Vec<String> =
            rows.map(|row| format!("{}={}", row["name"], row["refresh"]).replace('"', "")).collect();
        ways.sort();
        ways.join(" ")
    }

    fn wait_until(&mut self, what: &str, holds: impl Fn(&mut Sandbox) -> bool) {
        let deadline = Instant::now() + Duration::from_secs(300);
        while !holds(&mut self.lake) {
            assert!(Instant::now() < deadline, "{what}");
            std::thread::sleep(Duration::from_millis(100));
        }
    }
}

fn example(name: &str) {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let folders = std::iter::once(Path::new(DREDGE).parent().unwrap().into()).chain(std::env::split_paths(&path));
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("examples").join(name).join("run.sh");
    let output = Command::new("sh").arg(script).env("PATH", std::env::join_paths(folders).unwrap()).output().unwrap();
    let printed = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{printed}");
}

#[test]
fn the_medallion_example_runs() {
    example("medallion");
}

#[test]
fn the_replication_example_runs() {
    example("replication");
}

#[test]
fn the_erasure_example_runs() {
    example("erasure");
}

#[test]
fn a_pipeline_runs_on_a_cluster() {
    let (mut project, cluster) = (Project::new(), Cluster::start(2, &[]));
    let on_cluster = |flags: &[&'static str]| [flags, &["--coordinator", cluster.url.as_str()]].concat();
    assert_eq!(project.commits(&on_cluster(&[])), "", "there are no files yet");
    (1..4).for_each(|id| project.land(id, id, 10));
    let drawing = project.print(&on_cluster(&["--dry-run"]));
    assert!(drawing.contains("├─ silver") && drawing.contains("│  └─ gold"), "{drawing}");
    project.commits(&on_cluster(&[]));
    project.land(4, 1, 5);
    project.land(5, 1, -5);
    let expected = "accounts=merge bronze=append gold=groups silver=append silver_quarantine=append";
    assert_eq!(project.commits(&on_cluster(&[])), expected);
    project.lake.job("DELETE FROM bronze WHERE id = 2");
    assert_eq!(project.commits(&on_cluster(&["--select", "silver"])), "gold=groups silver=partitions");
    let slice = on_cluster(&["--select", "silver", "--where", "day = '2030-01-03'", "--job-id", "again"]);
    assert_eq!(project.commits(&slice), "gold=slice silver=slice");
    let version = project.lake.snapshot("silver").version;
    project.commits(&slice);
    assert_eq!(project.lake.snapshot("silver").version, version);
    let expected = "accounts=full gold=full silver=full silver_quarantine=full";
    assert_eq!(project.commits(&on_cluster(&["--full-refresh"])), expected);
    assert_eq!(project.lake.rows("SELECT * FROM gold"), ["2030-01-01 15", "2030-01-03 10"]);
    assert_eq!(project.commits(&[]), "");
}

#[test]
fn a_continuous_run_compacts_and_stops_cleanly() {
    let mut project = Project::new();
    let mut running =
        Running(project.command(&["--continuous", "--interval", "50ms"]).stdout(Stdio::null()).spawn().unwrap());
    for id in 1..=10 {
        project.land(id, 1, 1);
        let total = |lake: &mut Sandbox| lake.run("SELECT total FROM gold").map(|(rows, _)| rows.concat().concat());
        project.wait_until("the file reaches gold", |lake| total(lake).is_ok_and(|total| total == id.to_string()));
    }
    project.wait_until("small files are compacted", |lake| lake.snapshot("silver").files.len() == 1);
    // SAFETY: the process is our own child, and has not been waited for.
    assert_eq!(unsafe { libc::kill(running.0.id() as i32, libc::SIGTERM) }, 0);
    assert_eq!(running.0.wait().unwrap().code(), Some(0));
    assert_eq!(project.lake.rows("SELECT count(*), sum(amount) FROM silver"), ["10 10"]);
}
