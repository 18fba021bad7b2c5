//! CLONE, CONVERT TO DELTA and the manifest.

use crate::sandbox::Sandbox;

#[test]
fn a_deep_clone_copies_bytes_and_then_only_what_differs() {
    let mut sandbox = Sandbox::on_disk();
    sandbox.job("CREATE TABLE t TBLPROPERTIES ('delta.enableDeletionVectors' = true) AS SELECT id FROM range(10)");
    sandbox.job("INSERT INTO t SELECT id FROM range(10, 20); DELETE FROM t WHERE id = 1");
    let clone = "CREATE OR REPLACE TABLE copy DEEP CLONE t";
    sandbox.session.options.dry_run = true;
    let planned = sandbox.job(clone);
    sandbox.session.options.dry_run = false;
    assert!(sandbox.names("copy").is_empty());
    let done = sandbox.job(clone);
    let size: u64 = sandbox.snapshot("t").files.iter().map(|add| add.size).sum();
    assert_eq!((planned.bytes_copied, done.bytes_copied, done.files_added), (size, size, 2));

    sandbox.job("INSERT INTO t VALUES (20)");
    assert_eq!(sandbox.job(clone).files_added, 1);
    sandbox.job("DELETE FROM copy WHERE id = 2; DELETE FROM t WHERE id = 11");
    let again = sandbox.job(clone);
    assert_eq!((again.files_added, again.files_removed), (2, 2));
    let rows = sandbox.rows("SELECT id FROM t");
    // A shallow clone of the copy has its tags, but owns none of its files.
    assert_eq!(sandbox.job("CREATE TABLE c SHALLOW CLONE copy; REPLACE TABLE c DEEP CLONE t").files_added, 3);
    sandbox.job("DROP TABLE t");
    assert!(!sandbox.path("t").exists());
    assert_eq!(sandbox.rows("SELECT id FROM copy"), rows);
}

#[test]
fn converting_takes_partitions_from_folders_and_statistics_from_footers() {
    let mut sandbox = Sandbox::on_disk();
    sandbox.job(
        "CREATE TABLE t PARTITIONED BY (day, p) AS SELECT id AS k, if(id = 1, double('NaN'), 1d) AS x,
         DATE '2030-01-02' AS day, if(id < 5, 'a b%+=é', NULL) AS p FROM range(10)",
    );
    let (rows, root) = (sandbox.rows("SELECT * FROM t"), sandbox.root("t"));
    std::fs::remove_dir_all(sandbox.path("t/_delta_log")).unwrap();
    root.join("_SUCCESS").put("".into()).unwrap();
    let convert = |columns: &str| format!("CONVERT TO DELTA parquet.`{root}` {columns}");
    assert!(sandbox.refusal(&convert("")).contains("is partitioned by (day, p)"));
    assert!(sandbox.refusal(&convert("PARTITIONED BY (day INT, p STRING)")).contains("the partition column `day`"));
    root.join("notes.txt").put("not Parquet".into()).unwrap();
    let convert = convert("PARTITIONED BY (day DATE, p STRING)");
    assert!(sandbox.refusal(&convert).contains("notes.txt"));
    root.delete(&["notes.txt"]).unwrap();

    let before = sandbox.names("t");
    assert_eq!((sandbox.job(&convert).version, sandbox.job(&convert).version), (Some(0), None));
    assert!(before.iter().all(|name| root.join(name).stat().unwrap().is_some()));
    assert_eq!(sandbox.rows("SELECT * FROM t"), rows);
    assert_eq!(sandbox.rows("SELECT k FROM t WHERE x > 5"), ["1"]);
    assert_eq!(sandbox.job("DELETE FROM t WHERE k = 7").files_skipped, 1);
}

#[test]
fn the_manifest_follows_every_commit() {
    let mut sandbox = Sandbox::on_disk();
    let listed = |sandbox: &Sandbox| {
        let folder = sandbox.root("t/_symlink_format_manifest");
        let texts = folder.read_each(&sandbox.names("t/_symlink_format_manifest")).unwrap();
        let mut lines: Vec<String> = String::from_utf8(texts.concat()).unwrap().lines().map(String::from).collect();
        lines.sort();
        lines
    };
    let live = |sandbox: &Sandbox| {
        let url = |path: &str| format!("file:{}/{}", sandbox.root("t"), dredge_common::storage::decode_path(path));
        let mut urls: Vec<String> = sandbox.snapshot("t").files.iter().map(|add| url(&add.path)).collect();
        urls.sort();
        urls
    };
    sandbox
        .job("CREATE TABLE t PARTITIONED BY (p) AS SELECT * FROM VALUES (1, 'a b'), (2, 'c/d'), (3, NULL) AS v (k, p)");
    sandbox.job("GENERATE symlink_format_manifest FOR TABLE t");
    let names = ["p=__HIVE_DEFAULT_PARTITION__/manifest", "p=a b/manifest", "p=c%2Fd/manifest"];
    assert_eq!(sandbox.names("t/_symlink_format_manifest"), names);
    for statement in [
        "INSERT INTO t VALUES (4, 'e'); ALTER TABLE t SET TBLPROPERTIES ('delta.compatibility.symlinkFormatManifest.enabled' = true)",
        "INSERT INTO t VALUES (5, 'e')",
        "OPTIMIZE t",
        "DELETE FROM t WHERE k = 2",
        "RESTORE t TO VERSION AS OF 2",
        "TRUNCATE TABLE t",
    ] {
        sandbox.job(statement);
        assert_eq!(listed(&sandbox), live(&sandbox), "{statement}");
    }
    let vectors = "TBLPROPERTIES ('delta.enableDeletionVectors' = true)";
    assert!(sandbox.refusal(&format!("ALTER TABLE t SET {vectors}")).contains("deletion vectors"));
    sandbox.job(&format!("CREATE TABLE d {vectors} AS SELECT id FROM range(9); DELETE FROM d WHERE id = 1"));
    assert!(sandbox.refusal("GENERATE symlink_format_manifest FOR TABLE d").contains("PURGE"));
}

#[test]
fn a_restore_goes_to_the_version_of_a_time_and_keeps_the_log_in_order() {
    let mut sandbox = Sandbox::on_disk();
    sandbox.job("CREATE TABLE t AS SELECT 1 AS k; INSERT INTO t VALUES (2)");
    sandbox.job(
        "ALTER TABLE t SET TBLPROPERTIES ('delta.enableRowTracking' = true, 'delta.enableInCommitTimestamps' = true)",
    );
    let mut ids: Vec<_> = sandbox.snapshot("t").files.iter().map(|add| add.base_row_id).collect();
    ids.sort();
    assert_eq!(ids, [Some(0), Some(1)]);
    sandbox.set_time(&format!("t/_delta_log/{:020}.json", 0), 1_000_000_000_000);
    let restored = sandbox.job("RESTORE t TO TIMESTAMP AS OF '2010-01-01'");
    assert!(restored.own_columns().any(|column| column == ("num_of_files_after_restore", "1")));
    assert_eq!(sandbox.rows("SELECT k FROM t"), ["1"]);
    sandbox.job("RESTORE t TO VERSION AS OF 2");
    let since = "delta.inCommitTimestampEnablementVersion";
    assert_eq!(sandbox.rows(&format!("SHOW TBLPROPERTIES t ('{since}')")), [format!("{since} 4")]);
}
