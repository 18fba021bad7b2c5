//! What VACUUM and log clean-up must spare, and what they must not.

use super::UNCHECKED;
use crate::sandbox::{Sandbox, resources};
use bytes::Bytes;
use dredge_common::storage::{Entry, Memory, Put, Storage, Stores, Upload};
use dredge_common::{Error, Kind, Result};
use dredge_coordinator::Options;
use dredge_coordinator::job::{CLOCK_SKEW, now};
use dredge_coordinator::lifecycle::{Sweep, clean_log, expired_log, vacuum};
use std::ops::Range;
use std::os::unix::fs::symlink;
use std::sync::{Arc, Mutex};
use std::time::Duration;

const DAY: i64 = 86_400_000;
const AT_ONCE: Sweep = Sweep { retain: Some(Duration::ZERO), is_lite: false, is_dry: false };

type Hook = Box<dyn FnOnce() -> Result<()> + Send>;

/// A store that runs a hook just before the first put or delete of a key with some text in it.
#[derive(Default)]
struct Hooked {
    files: Memory,
    hook: Mutex<Option<(&'static str, Hook)>>,
}

impl Hooked {
    fn before(&self, text: &'static str, hook: impl FnOnce() -> Result<()> + Send + 'static) {
        *self.hook.lock().unwrap() = Some((text, Box::new(hook)));
    }

    fn fire(&self, key: &str) -> Result<()> {
        let hook = self.hook.lock().unwrap().take_if(|(text, _)| key.contains(*text));
        hook.map_or(Ok(()), |(_, hook)| hook())
    }
}

impl Storage for Hooked {
    fn read(&self, key: &str) -> Result<Bytes> {
        self.files.read(key)
    }

    fn read_ranges(&self, key: &str, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        self.files.read_ranges(key, ranges)
    }

    fn stat(&self, key: &str) -> Result<Option<Entry>> {
        self.files.stat(key)
    }

    fn list(&self, folder: &str, after: &str) -> Result<Vec<Entry>> {
        self.files.list(folder, after)
    }

    fn put(&self, key: &str, bytes: Bytes) -> Result<()> {
        self.files.put(key, bytes)
    }

    fn put_if_absent(&self, key: &str, bytes: Bytes) -> Result<Put> {
        self.fire(key).and_then(|()| self.files.put_if_absent(key, bytes))
    }

    fn upload(&self, key: &str) -> Result<Box<dyn Upload>> {
        self.files.upload(key)
    }

    fn delete(&self, keys: &[String]) -> Result<()> {
        keys.iter().try_for_each(|key| self.fire(key)).and_then(|()| self.files.delete(keys))
    }
}

fn session(store: &Arc<Hooked>, job_id: Option<&str>) -> Sandbox {
    let stores = Stores::default();
    stores.mount("memory://lake", store.clone());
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
fn nothing_goes_that_is_not_the_tables_own() {
    let mut sandbox = Sandbox::on_disk();
    sandbox.job("CREATE TABLE t PARTITIONED BY (p) AS SELECT 1 AS k, 'x' AS p; CREATE TABLE other AS SELECT 2 AS k");
    sandbox.job("CREATE TABLE t.inner AS SELECT 3 AS k; CREATE TABLE t.twin SHALLOW CLONE t; UPDATE t SET k = 4");
    // A live file that is itself a link needs its target.
    let live = sandbox.path(&format!("t/{}", sandbox.snapshot("t").files[0].path));
    std::fs::rename(&live, sandbox.path("t/target")).unwrap();
    symlink(sandbox.path("t/target"), live).unwrap();
    symlink(sandbox.path("other"), sandbox.path("t/outward")).unwrap();
    symlink(sandbox.path("t/p=x"), sandbox.path("t/alias")).unwrap();
    sandbox.root("loose/file").put("x".into()).unwrap();
    symlink(sandbox.path("loose"), sandbox.path("t/loose")).unwrap();
    for name in ["_checkpoints/offsets", ".hidden", "stray #1", ".stray #1.crc", "old/stray"] {
        sandbox.root("t").join(name).put("x".into()).unwrap();
    }
    let (before, root) = (sandbox.names(""), sandbox.root("t"));
    let listed = sandbox.rows(&format!("{UNCHECKED}; VACUUM t RETAIN 0 HOURS DRY RUN"));
    assert_eq!(listed, [format!("file:{root}/old/stray"), format!("file:{root}/stray #1")]);
    assert_eq!(sandbox.job("VACUUM t LITE").files_removed + sandbox.job("VACUUM t").files_removed, 0);
    assert_eq!(sandbox.names(""), before);

    sandbox.job("VACUUM t RETAIN 0 HOURS");
    let gone: Vec<String> = before.into_iter().filter(|name| !sandbox.path(name).exists()).collect();
    assert_eq!(gone, ["t/.stray #1.crc", "t/old/stray", "t/stray #1"]);
    assert_eq!(sandbox.rows("SELECT k FROM t; SELECT k FROM t.inner; SELECT k FROM t.twin"), ["1", "3", "4"]);
    sandbox.job("DROP TABLE t");
    assert_eq!(sandbox.rows("SELECT k FROM other; SELECT k FROM t.inner"), ["2", "3"]);
    assert!(sandbox.path("loose/file").exists());
}

#[test]
fn a_longer_retention_than_the_checkpoint_remembers_is_kept() {
    let mut sandbox = Sandbox::on_disk();
    CLOCK_SKEW.set(-20 * DAY);
    sandbox.job("CREATE TABLE t TBLPROPERTIES ('delta.checkpointInterval' = 2) AS SELECT 1 AS k; TRUNCATE TABLE t");
    CLOCK_SKEW.set(0);
    sandbox.job("INSERT INTO t VALUES (2)");
    assert!(sandbox.snapshot("t").tombstones.is_empty());
    let data = sandbox.names("t").into_iter().filter(|name| name.starts_with("part-"));
    data.for_each(|name| sandbox.set_time(&format!("t/{name}"), now() - 40 * DAY));
    assert_eq!(sandbox.job("VACUUM t RETAIN 720 HOURS").files_removed, 0);
    assert_eq!(sandbox.job("VACUUM t").files_removed, 1);
}

#[test]
fn a_cleaned_log_starts_at_a_checkpoint_that_opens() {
    let mut sandbox = Sandbox::on_disk();
    sandbox.job("CREATE TABLE t (k INT) TBLPROPERTIES ('delta.checkpointInterval' = 2)");
    (1..=8).for_each(|k| _ = sandbox.job(&format!("INSERT INTO t VALUES ({k})")));
    (0..=7).for_each(|version| sandbox.set_time(&format!("t/_delta_log/{version:020}.json"), now() - 31 * DAY));
    let log = sandbox.root("t/_delta_log");
    log.join(&format!("{:020}.checkpoint.parquet", 6)).put("damaged".into()).unwrap();
    let (snapshot, before) = (sandbox.snapshot("t"), sandbox.names("t").len());
    assert_eq!(expired_log(&snapshot, now() - 2 * DAY).unwrap().files, 0);
    let expected = expired_log(&snapshot, now()).unwrap();
    assert_eq!(clean_log(&snapshot, now()).unwrap(), expected);
    assert_eq!(before - sandbox.names("t").len(), expected.files as usize);
    assert_eq!(sandbox.names("t/_delta_log")[0], format!("{:020}.checkpoint.parquet", 4));
    assert_eq!(sandbox.rows("SELECT count(*) FROM t VERSION AS OF 7"), ["7"]);
    assert!(sandbox.refusal("SELECT * FROM t VERSION AS OF 3").contains("the earliest is 4"));
    assert!(sandbox.refusal("VACUUM t LITE").contains("use FULL"));
    sandbox.job("VACUUM t; VACUUM t LITE; ALTER TABLE t SET TBLPROPERTIES ('delta.enableExpiredLogCleanup' = false)");
    assert_eq!(clean_log(&sandbox.snapshot("t"), now() + 99 * DAY).unwrap().files, 0);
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
    let script = "DROP TABLE t; CREATE TABLE t AS SELECT 7 AS k; ALTER TABLE t ADD COLUMN v INT";
    session(&store, Some("j")).job(script);
    sandbox.job("INSERT INTO t VALUES (8, 8)");
    session(&store, Some("j")).job(script);
    assert_eq!(sandbox.rows("SELECT k FROM t"), ["7", "8"]);
}
