//! What jobs do to files: their sizes, what is copied or skipped, and how the log is kept.

use crate::sandbox::{Sandbox, resources};
use dredge_common::storage::Stores;
use dredge_coordinator::Options;

const ROWS: &str =
    "SELECT id, xxhash64(id) AS a, pmod(xxhash64(id, 1), 1000) AS b, concat('text ', id) AS c FROM range";
const FINGERPRINT: &str = "SELECT count(*), sum(pmod(xxhash64(id, a, b, c), 1000003)) FROM t";

fn loaded(files: u64, rows: u64) -> Sandbox {
    let mut sandbox = Sandbox::in_memory();
    sandbox.job(&format!("CREATE TABLE t AS {ROWS}({rows})"));
    (1..files)
        .for_each(|file| _ = sandbox.job(&format!("INSERT INTO t {ROWS}({}, {})", file * rows, (file + 1) * rows)));
    sandbox
}

fn sizes(sandbox: &Sandbox) -> Vec<u64> {
    let mut sizes: Vec<u64> = sandbox.snapshot("t").files.iter().map(|add| add.size).collect();
    sizes.sort();
    sizes
}

#[test]
fn a_stream_is_cut_near_the_target_size() {
    for target in [100_000, 2_000_000] {
        let mut sandbox = Sandbox::in_memory();
        sandbox.job(&format!("SET dredge.targetFileSize = {target}; CREATE TABLE t AS {ROWS}(500000)"));
        let sizes = sizes(&sandbox);
        assert!(
            sizes.len() > 2 && sizes[1..].iter().all(|size| (target * 8 / 10..target * 12 / 10).contains(size)),
            "{sizes:?}"
        );
    }
}

#[test]
fn compaction_copies_good_row_groups_and_encodes_small_ones() {
    let mut sandbox = loaded(2, 150_000);
    (0..3).for_each(|_| _ = sandbox.job(&format!("INSERT INTO t {ROWS}(10)")));
    let before = sandbox.rows(FINGERPRINT);
    let result = sandbox.job("OPTIMIZE t");
    assert_eq!((result.files_removed, result.files_added), (5, 1));
    assert!(result.bytes_copied * 100 > result.bytes_written * 99, "{result:?}");
    let file = &sandbox.snapshot("t").files[0];
    let footer = dredge_worker::read::footer(
        &sandbox.root("t").join(&file.path),
        file.size,
        dredge_worker::read::Prefetch::Footer,
    )
    .unwrap()
    .0;
    assert_eq!(
        footer.metadata().row_groups().iter().map(|group| group.num_rows()).collect::<Vec<_>>(),
        [150_000, 150_000, 30]
    );
    assert_eq!(sandbox.rows(FINGERPRINT), before);
    assert_eq!(sandbox.job("OPTIMIZE t").version, None);
}

#[test]
fn compaction_joins_small_chunks_of_plain_text_without_encoding_them() {
    let mut sandbox = Sandbox::in_memory();
    sandbox.job("CREATE TABLE t (id BIGINT, c STRING)");
    let text = "concat(lpad(id, 6, '0'), repeat('é', 70), md5(string(id)))";
    // Copied: one page, several, and one with nulls. Encoded: too few rows, and several pages with nulls.
    let files = [(5000, 0), (5000, 0), (30_000, 0), (9, 0), (2500, 2), (30_000, 5), (5000, 0)];
    for (number, (rows, nulls)) in (0..).zip(files) {
        let ids = format!("range({}, {})", number * 100_000, number * 100_000 + rows);
        sandbox.job(&format!("INSERT INTO t SELECT id, IF(id % 7 < {nulls}, NULL, {text}) FROM {ids}"));
    }
    let summary = "SELECT count(*), count(c), min(c), max(c), sum(pmod(xxhash64(id, c), 1000003)) FROM t";
    let before = sandbox.rows(summary);
    let result = sandbox.job("OPTIMIZE t");
    assert!(result.files_added == 1 && result.bytes_copied * 2 > result.bytes_written, "{result:?}");
    assert_eq!(sandbox.rows(summary), before);
    for id in [0, 229_999, 300_008, 402_497, 604_999] {
        let lookup = format!("SELECT id FROM t WHERE c = {}", text.replace("id", &id.to_string()));
        assert_eq!(sandbox.rows(&lookup), [id.to_string()]);
    }
    assert_eq!(sandbox.rows("SELECT count(*) + (SELECT count(c) FROM t) FROM t WHERE c IS NULL"), ["77509"]);
}

#[test]
fn zorder_clusters_once_and_then_only_what_is_new() {
    let mut sandbox = loaded(4, 50_000);
    let (before, zorder) =
        (sandbox.rows(FINGERPRINT), "SET dredge.targetFileSize = 200kb; OPTIMIZE t ZORDER BY (b, c)");
    let first = sandbox.job(zorder);
    assert_eq!(sandbox.rows(FINGERPRINT), before);
    sandbox.session.options.dry_run = true;
    for lookup in ["b = 500", "c = 'text 5000'"] {
        let read = sandbox.job(&format!("DELETE FROM t WHERE {lookup}")).files_read as f64;
        assert!(read <= 1.5 * (first.files_added as f64).sqrt(), "{lookup} reads {read} of {first:?}");
    }
    sandbox.session.options.dry_run = false;
    assert_eq!(sandbox.job(zorder).version, None);
    sandbox.job(&format!("INSERT INTO t {ROWS}(1000)"));
    assert_eq!(sandbox.job(zorder).files_removed, 1);
}

#[test]
fn a_merge_skips_by_actual_keys_and_copies_unchanged_columns() {
    let mut sandbox = loaded(5, 20_000);
    let source = "SELECT id, a, b + 1 AS b, c FROM t WHERE id IN (3, 99999)";
    let result = sandbox.job(&format!("MERGE INTO t USING ({source}) s ON t.id = s.id WHEN MATCHED THEN UPDATE SET *"));
    assert_eq!((result.num_updated_rows, result.files_removed, result.files_skipped), (2, 2, 3));
    assert!(result.bytes_copied * 10 > result.bytes_written * 8, "{result:?}");
}

#[test]
fn deleting_whole_files_reads_nothing() {
    let result = loaded(3, 100).job("DELETE FROM t WHERE id >= 100");
    assert_eq!((result.num_deleted_rows, result.files_removed, result.bytes_read), (200, 2, 0));
}

#[test]
fn many_partitions_in_little_memory_get_one_file_each() {
    let options = Options { warehouse: format!("{}/lake", Stores::SCRATCH), ..Options::default() };
    let mut sandbox = Sandbox::new(options, resources(Stores::default(), 16 << 20));
    assert_eq!(sandbox.job(&format!("CREATE TABLE t PARTITIONED BY (b) AS {ROWS}(200000)")).files_added, 1000);
    let expected = sandbox.rows(&FINGERPRINT.replace("FROM t", &format!("FROM ({ROWS}(200000))")));
    assert_eq!(sandbox.rows(FINGERPRINT), expected);
    assert_eq!(sandbox.job("UPDATE t SET c = upper(c)").num_updated_rows, 200_000);
    assert_eq!(sandbox.rows("SELECT count(*) FROM t WHERE c = concat('TEXT ', id)"), ["200000"]);
}

#[test]
fn rows_that_come_partition_by_partition_never_spill() {
    let options = Options { warehouse: format!("{}/lake", Stores::SCRATCH), ..Options::default() };
    let folder = tempfile::tempdir().unwrap();
    let spill_dir = folder.path().join("spill");
    let resources =
        dredge_worker::Resources { spill_dir: spill_dir.clone(), ..resources(Stores::default(), 128 << 20) };
    let mut sandbox = Sandbox::new(options, resources);
    // Once the engine has started, a file in the folder's place makes any spill fail.
    sandbox.rows("SELECT 1");
    std::fs::remove_dir_all(&spill_dir).and_then(|()| std::fs::write(&spill_dir, "")).unwrap();
    let result = sandbox.job("CREATE TABLE t PARTITIONED BY (p) AS SELECT id, id DIV 50000 AS p FROM range(2000000)");
    assert_eq!(result.files_added, 40);
    assert_eq!(sandbox.rows("SELECT count(*), sum(id) FROM t WHERE p = id DIV 50000"), ["2000000 1999999000000"]);
}

#[test]
fn zorder_copes_with_very_long_strings() {
    let mut sandbox = Sandbox::in_memory();
    sandbox.job("CREATE TABLE t AS SELECT id, pmod(xxhash64(id), 100) AS b, concat(id, repeat('x', 524288)) AS c FROM range(300)");
    sandbox.job("SET dredge.targetFileSize = 1mb; OPTIMIZE t ZORDER BY (b, id)");
    assert_eq!(sandbox.rows("SELECT count(DISTINCT id) FROM t WHERE c = concat(id, repeat('x', 524288))"), ["300"]);
}

#[test]
fn a_table_opens_whatever_happened_to_its_checkpoints() {
    let mut sandbox = loaded(23, 1);
    let (log, expected) = (sandbox.root("t").join("_delta_log"), sandbox.rows(FINGERPRINT));
    let checkpoint = |version: u64| format!("{version:020}.checkpoint.parquet");
    let checkpoints: Vec<String> =
        log.list("").unwrap().into_iter().map(|entry| entry.name).filter(|name| name.contains(".checkpoint")).collect();
    assert_eq!(checkpoints, [checkpoint(10), checkpoint(20)]);
    log.delete(&(0..10).map(|version| format!("{version:020}.json")).collect::<Vec<_>>()).unwrap();
    for hint in [r#"{"version":10}"#, r#"{"version":15}"#, "{"] {
        log.join("_last_checkpoint").put(hint.into()).unwrap();
        assert_eq!(sandbox.rows(FINGERPRINT), expected);
    }
    log.delete(&["_last_checkpoint"]).unwrap();
    log.join(&checkpoint(20)).put("half a file".into()).unwrap();
    assert_eq!(sandbox.rows(FINGERPRINT), expected);
    assert!(sandbox.run("SELECT * FROM t VERSION AS OF 9").unwrap_err().message.contains("the earliest is 10"));
}

#[test]
fn a_journal_is_resumed_only_well_within_the_retention() {
    for (retention, reused) in [("1 day", 1), ("0 seconds", 0)] {
        let mut sandbox = Sandbox::in_memory();
        let properties = format!("TBLPROPERTIES ('delta.deletedFileRetentionDuration' = '{retention}')");
        sandbox.job(&format!("CREATE TABLE t PARTITIONED BY (p) {properties} AS SELECT id, id AS p FROM range(2)"));
        let last = sandbox.snapshot("t").files.iter().map(|add| add.path.clone()).max().unwrap();
        let (file, options) =
            (sandbox.root("t").join(&last), Options { job_id: Some("j".into()), ..sandbox.session.options.clone() });
        let run =
            || Sandbox::new(options.clone(), (*sandbox.session.resources).clone()).run("OPTIMIZE t ZORDER BY (id)");
        let intact = file.read().unwrap();
        file.put("damaged".into()).unwrap();
        assert!(run().is_err());
        file.put(intact).unwrap();
        assert_eq!(run().unwrap().1.tasks_reused, reused);
    }
}

#[test]
fn a_time_finds_the_version_that_was_current() {
    let mut sandbox = Sandbox::in_memory();
    sandbox.job("CREATE TABLE t (k INT) TBLPROPERTIES ('delta.enableInCommitTimestamps' = 'true'); INSERT INTO t VALUES (1); INSERT INTO t VALUES (2)");
    for row in sandbox.run("DESCRIBE HISTORY t").unwrap().0 {
        assert_eq!(sandbox.rows(&format!("SELECT count(*) FROM t TIMESTAMP AS OF '{}'", row[1])), [row[0].clone()]);
    }
}

#[test]
fn an_update_larger_than_its_buffer_is_applied_in_parts() {
    for vectors in [false, true] {
        let mut sandbox = Sandbox::in_memory();
        sandbox.job(&format!(
            "CREATE TABLE t TBLPROPERTIES ('delta.enableDeletionVectors' = '{vectors}') AS {ROWS}(100000);
             INSERT INTO t {ROWS}(100000, 200000); INSERT INTO t {ROWS}(200000, 300000); OPTIMIZE t"
        ));
        let changed = "SELECT id, a, b, CASE WHEN b < 400 THEN concat(c, ' and more') ELSE c END AS c FROM t";
        let expected = sandbox.rows(&FINGERPRINT.replace("FROM t", &format!("FROM ({changed})")));
        let tight = dredge_worker::Resources { memory: 16 << 20, ..(*sandbox.session.resources).clone() };
        let mut sandbox = Sandbox::new(sandbox.session.options.clone(), tight);
        sandbox.job("UPDATE t SET c = concat(c, ' and more') WHERE b < 400");
        assert_eq!(sandbox.snapshot("t").files.len(), 1 + usize::from(vectors));
        assert_eq!(sandbox.rows(FINGERPRINT), expected);
    }
}
