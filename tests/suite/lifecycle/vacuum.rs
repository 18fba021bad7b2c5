//! What VACUUM and log clean-up must spare, and what they must not.

use super::{DAY, UNCHECKED};
use crate::sandbox::Sandbox;
use dredge_coordinator::job::{CLOCK_SKEW, now};
use dredge_coordinator::lifecycle::{clean_log, expired_log};
use std::os::unix::fs::symlink;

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
    assert!(sandbox.path("loose/file").exists() && !sandbox.path("t/loose").is_symlink());

    symlink(sandbox.path("other"), sandbox.path("linked")).unwrap();
    sandbox.job("DROP TABLE linked");
    assert!(!sandbox.path("linked").is_symlink());
    assert_eq!(sandbox.rows("SELECT k FROM other"), ["2"]);
}

#[test]
fn a_nested_clone_keeps_its_files_even_if_it_does_not_open() {
    let mut sandbox = Sandbox::on_disk();
    sandbox.job(&format!("{UNCHECKED}; CREATE TABLE t AS SELECT 1 AS k; CREATE TABLE t.old.twin SHALLOW CLONE t"));
    sandbox.job("UPDATE t SET k = 2");
    assert_eq!(sandbox.job("VACUUM t LITE RETAIN 0 HOURS").files_removed, 0);

    let log = sandbox.root("t/old/twin/_delta_log");
    let newer = r#"{"protocol":{"minReaderVersion":9,"minWriterVersion":9}}"#;
    log.join(&format!("{:020}.json", 1)).put(newer.into()).unwrap();
    assert_eq!(sandbox.job("VACUUM t RETAIN 0 HOURS").files_removed, 0);
    log.join(&format!("{:020}.checkpoint.parquet", 1)).put("damaged".into()).unwrap();
    log.delete(&[format!("{:020}.json", 0)]).unwrap();
    assert!(sandbox.refusal("VACUUM t RETAIN 0 HOURS").contains("a nested table needs"));
    assert_eq!(sandbox.job("DROP TABLE t.old.twin; VACUUM t RETAIN 0 HOURS").files_removed, 1);
}

#[test]
fn the_half_made_puts_of_killed_jobs_go_once_no_put_could_be_that_slow() {
    let mut sandbox = Sandbox::on_disk();
    sandbox.job(&format!("{UNCHECKED}; CREATE TABLE t AS SELECT 1 AS k"));
    let id = "0b5e3f0e-5b0c-4a52-9d1c-6a4f1f0c7e21";
    let names = [format!("t/_delta_log/.{id}.tmp"), format!("t/_dredge/probe-{id}"), "t/.mine.tmp".into()];
    names.iter().for_each(|name| sandbox.root(name).put("x".into()).unwrap());
    assert_eq!(sandbox.job("VACUUM t RETAIN 0 HOURS").files_removed, 0);
    names.iter().for_each(|name| sandbox.set_time(name, now() - 8 * DAY));
    sandbox.job("VACUUM t");
    assert_eq!(names.map(|name| sandbox.path(&name).exists()), [false, false, true]);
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
