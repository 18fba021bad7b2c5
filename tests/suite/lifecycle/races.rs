//! VACUUM, RESTORE, ALTER and DROP beside other jobs, and after jobs that were killed.

use super::{DAY, UNCHECKED};
use crate::sandbox::{Sandbox, resources};
use crate::watched::Watched;
use dredge_common::storage::{Memory, Stores};
use dredge_common::{Error, Kind, Result};
use dredge_coordinator::Options;
use dredge_coordinator::job::now;
use dredge_coordinator::lifecycle::{Sweep, vacuum};
use std::sync::{Arc, Mutex};
use std::time::Duration;

const AT_ONCE: Sweep = Sweep { retain: Some(Duration::ZERO), is_lite: false, is_dry: false };

type Hook = Box<dyn FnOnce() -> Result<()> + Send>;

/// Files, and a hook that runs just before the first commit or delete of a key with some text in it.
#[derive(Default)]
struct Hooked {
    files: Memory,
    hook: Mutex<Option<(&'static str, Hook)>>,
}

impl Hooked {
    fn before(&self, text: &'static str, hook: impl FnOnce() -> Result<()> + Send + 'static) {
        *self.hook.lock().unwrap() = Some((text, Box::new(hook)));
    }

    fn fire(&self, keys: &[String]) -> Result<()> {
        let hook = self.hook.lock().unwrap().take_if(|(text, _)| keys.iter().any(|key| key.contains(*text)));
        hook.map_or(Ok(()), |(_, hook)| hook())
    }
}

fn session(store: &Arc<Hooked>, job_id: Option<&str>) -> Sandbox {
    let stores = Stores::default();
    let hooked = store.clone();
    let watched = Watched { files: store.files.clone(), before: Box::new(move |keys| hooked.fire(keys)) };
    stores.mount("memory://lake", Arc::new(watched));
    let options = Options { warehouse: "memory://lake".into(), job_id: job_id.map(String::from), ..Options::default() };
    let mut sandbox = Sandbox::new(options, resources(stores, 1 << 30));
    sandbox.job(&format!("{UNCHECKED}; SET spark.sql.parquet.compression.codec = none"));
    sandbox
}

/// Leaves the job `j` with its tasks done and its commit not made.
fn kill(store: &Arc<Hooked>, sql: &str) {
    store.before("_delta_log/", || Err(Error::new(Kind::Storage, "killed")));
    assert!(session(store, Some("j")).refusal(sql).contains("killed"));
}

fn start() -> (Arc<Hooked>, Sandbox) {
    let store = Arc::default();
    let mut sandbox = session(&store, None);
    sandbox.job("CREATE TABLE t (k INT, v STRING) TBLPROPERTIES ('delta.enableChangeDataFeed' = true)");
    sandbox.job("INSERT INTO t VALUES (1, 'a'), (2, 'b-secret'), (3, 'c')");
    (store, sandbox)
}

fn holders(sandbox: &Sandbox, value: &str) -> Vec<String> {
    let holds = |name: &String| String::from_utf8_lossy(&sandbox.root("t").join(name).read().unwrap()).contains(value);
    sandbox.names("t").into_iter().filter(holds).collect()
}

#[test]
fn a_resumable_job_keeps_its_files_until_its_journal_expires() {
    let (store, mut sandbox) = start();
    let update = "UPDATE t SET v = v || '!' WHERE k = 1";
    kill(&store, update);
    sandbox.root("t/stray.parquet").put("x".into()).unwrap();
    assert_eq!(sandbox.job("VACUUM t RETAIN 0 HOURS").files_removed, 1);
    assert_eq!(session(&store, Some("j")).job(update).tasks_reused, 1);
    assert_eq!(sandbox.rows("SELECT v FROM t WHERE k = 1"), ["a!"]);

    let (store, sandbox) = start();
    let before = sandbox.names("t");
    kill(&store, update);
    let sweep =
        |days| vacuum(&sandbox.session.resources, &sandbox.snapshot("t"), now() + days * DAY, &Sweep::default());
    assert!(sweep(6).unwrap().files.is_empty());
    sweep(8).unwrap();
    let outside_log =
        |names: Vec<String>| names.into_iter().filter(|name| !name.starts_with("_delta_log")).collect::<Vec<_>>();
    assert_eq!(outside_log(sandbox.names("t")), outside_log(before));
}

#[test]
fn an_erased_value_is_left_in_no_file() {
    let (store, mut sandbox) = start();
    kill(&store, "UPDATE t SET v = v || '!'");
    sandbox.root("t/_dredge/-rows-dead-1.arrows").put("b-secret".into()).unwrap();
    sandbox.root("t/_dredge/state/loaded/1").put("kept".into()).unwrap();
    sandbox.job("DELETE FROM t WHERE k = 2");
    let found = holders(&sandbox, "b-secret");
    assert!(["_change_data/", "_dredge/jobs/", "part-"].iter().all(|at| found.iter().any(|name| name.starts_with(at))));
    sandbox.job("VACUUM t RETAIN 0 HOURS");
    assert_eq!(holders(&sandbox, "b-secret"), [""; 0]);
    assert_eq!(sandbox.names("t/_dredge"), ["state/loaded/1"]);

    // The log's statistics hold the least and greatest values until it is cleaned up.
    sandbox.job("INSERT INTO t VALUES (4, 'z-secret'); DELETE FROM t WHERE v = 'z-secret'; VACUUM t RETAIN 0 HOURS");
    assert!(!holders(&sandbox, "z-secret").is_empty());
    sandbox.job(
        "ALTER TABLE t SET TBLPROPERTIES ('delta.logRetentionDuration' = '0 days', 'delta.checkpointInterval' = 1)",
    );
    assert_eq!(holders(&sandbox, "z-secret"), [""; 0]);
    assert_eq!(sandbox.rows("SELECT k FROM t"), ["1", "3"]);
}

#[test]
fn a_job_whose_files_are_vacuumed_before_its_commit_writes_them_again() {
    let (store, mut sandbox) = start();
    let other = store.clone();
    store.before("_delta_log/", move || {
        assert_eq!(session(&other, None).job("VACUUM t RETAIN 0 HOURS").files_removed, 1);
        Ok(())
    });
    assert_eq!(sandbox.job("INSERT INTO t VALUES (4, 'd')").version, Some(4));
    assert_eq!(sandbox.rows("SELECT k FROM t"), ["1", "2", "3", "4"]);
}

#[test]
fn a_restore_and_a_vacuum_never_both_get_their_way() {
    let (store, mut sandbox) = start();
    sandbox.job("TRUNCATE TABLE t");
    let stale = sandbox.snapshot("t");
    sandbox.job("RESTORE t TO VERSION AS OF 1");
    assert!(vacuum(&sandbox.session.resources, &stale, now(), &AT_ONCE).unwrap().files.is_empty());
    assert_eq!(sandbox.rows("SELECT k FROM t").len(), 3);

    // The files are still there, but a VACUUM has begun to remove them.
    sandbox.job("TRUNCATE TABLE t");
    let other = store.clone();
    store.before("part-", move || {
        assert!(session(&other, None).refusal("RESTORE t TO VERSION AS OF 1").contains("being vacuumed"));
        Ok(())
    });
    assert_eq!(sandbox.job("VACUUM t RETAIN 0 HOURS").files_removed, 1);

    let (store, mut sandbox) = start();
    sandbox.job("TRUNCATE TABLE t");
    let other = store.clone();
    store.before("_delta_log/", move || session(&other, None).run("VACUUM t RETAIN 0 HOURS").map(drop));
    assert!(sandbox.refusal("RESTORE t TO VERSION AS OF 1").contains("were vacuumed"));
}

#[test]
fn a_constraint_sees_the_rows_that_arrive_while_it_is_checked() {
    let (store, mut sandbox) = start();
    let other = store.clone();
    store.before("_delta_log/", move || session(&other, None).run("INSERT INTO t VALUES (9, 'x')").map(drop));
    assert!(sandbox.refusal("ALTER TABLE t ADD CONSTRAINT small CHECK (k < 5)").contains("1 of its rows"));
}

#[test]
fn a_script_that_drops_a_table_applies_once() {
    let (store, mut sandbox) = start();
    let script = "TRUNCATE TABLE t; DROP TABLE t; CREATE TABLE t AS SELECT 7 AS k; ALTER TABLE t ADD COLUMN v INT";
    session(&store, Some("j")).job(script);
    sandbox.job("INSERT INTO t VALUES (8, 8)");
    session(&store, Some("j")).job(script);
    assert_eq!(sandbox.rows("SELECT k FROM t"), ["7", "8"]);
}

#[test]
fn a_drop_that_was_cut_short_is_finished_by_the_next() {
    let script = "DROP TABLE t; CREATE TABLE t AS SELECT 7 AS k";
    // It is killed before the last commit goes, and then before the new table's journal is begun.
    for (job_id, moment) in [(None, "1.json"), (Some("j"), "1.json"), (Some("j"), "_dredge/jobs/")] {
        let (store, mut sandbox) = start();
        store.before(moment, || Err(Error::new(Kind::Storage, "killed")));
        assert!(session(&store, job_id).refusal(script).contains("killed"));
        assert!(sandbox.run("SELECT * FROM t").is_err());
        session(&store, job_id).job(script);
        assert_eq!(sandbox.rows("SELECT k FROM t"), ["7"]);
    }
}

#[test]
fn a_vacuum_that_never_ended_bars_only_the_files_that_it_was_removing() {
    let (store, mut sandbox) = start();
    sandbox.job("TRUNCATE TABLE t; RESTORE t TO VERSION AS OF 1");
    sandbox.root("t/stray").put("x".into()).unwrap();
    store.before("5.json", || Err(Error::new(Kind::Storage, "killed")));
    assert!(sandbox.refusal("VACUUM t RETAIN 0 HOURS").contains("killed"));
    sandbox.job("TRUNCATE TABLE t; RESTORE t TO VERSION AS OF 1");
    assert_eq!(sandbox.rows("SELECT k FROM t"), ["1", "2", "3"]);
}
