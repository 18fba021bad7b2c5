//! MERGEs whose source or changes are too large for the coordinator.

use super::{Ended, SHUFFLE, Site};

const FINGERPRINT: &str = "SELECT count(*), sum(id), sum(k) FROM t";

fn counts(ran: &Ended) -> [u64; 3] {
    ["num_updated_rows", "num_inserted_rows", "num_deleted_rows"].map(|name| ran.rows[0][name].as_u64().unwrap())
}

#[track_caller]
fn assert_tidy(site: &Site) {
    let files = site.sandbox.root("t").list("").unwrap();
    assert_eq!(Vec::from_iter(files.iter().map(|file| &file.name).filter(|name| name.contains("-rows-"))), [""; 0]);
}

#[test]
fn a_source_larger_than_memory_is_stored_and_still_prunes() {
    for (workers, note) in [(0, "was spilled"), (2, "was stored by its tasks")] {
        let mut site = Site::new(workers, "8mb");
        site.sandbox.job(
            "CREATE TABLE t PARTITIONED BY (p) AS SELECT id, 0L AS k, id DIV 5000 AS p, '' AS pad FROM range(160000);
             CREATE TABLE s PARTITIONED BY (p) AS SELECT id, 1L AS k, id DIV 5000 AS p, repeat(md5(CAST(id AS STRING)), 3) AS pad
             FROM range(80000, 170000)",
        );
        let ran = site.sql(
            "SET spark.sql.autoBroadcastJoinThreshold = 65536;
             MERGE INTO t USING s ON t.id = s.id WHEN MATCHED AND s.id % 10 = 0 THEN DELETE
             WHEN MATCHED THEN UPDATE SET * WHEN NOT MATCHED THEN INSERT *",
        );
        assert_eq!((counts(ran.noted(note)), &ran.rows[0]["files_skipped"]), ([72_000, 10_000, 8_000], &16.into()));
        let kept = (0..170_000i64).filter(|id| !(80_000..160_000).contains(id) || id % 10 != 0);
        assert_eq!(site.sandbox.rows(FINGERPRINT), [format!("162000 {} 82000", kept.sum::<i64>())]);
        assert_eq!(
            site.sandbox.rows("SELECT count(*) FROM t WHERE pad = repeat(md5(CAST(id AS STRING)), 3)"),
            ["82000"]
        );
        assert_tidy(&site);
    }
}

#[test]
fn workers_match_a_large_merge_and_store_its_changes() {
    let mut site = Site::new(2, "1gb");
    site.table("t", 20_000, "0");
    site.table("s", 24_000, "1");
    let merge = |source: &str, clauses: &str| {
        format!("MERGE INTO t USING (SELECT * FROM s WHERE {source}) s ON t.id = s.id {clauses}")
    };
    let (update, insert) = ("WHEN MATCHED THEN UPDATE SET k = t.k + s.k", "WHEN NOT MATCHED THEN INSERT *");
    let small = "SET spark.sql.autoBroadcastJoinThreshold = 16384;";
    let cases = [
        (small, merge("id % 100 = 0", update), [200, 0, 0]),
        (small, merge("id % 100 = 0", &format!("{update} {insert}")), [200, 40, 0]),
        (
            SHUFFLE,
            merge("id % 2 = 0", &format!("{update} {insert} WHEN NOT MATCHED BY SOURCE THEN DELETE")),
            [10_040, 1_960, 10_000],
        ),
        (SHUFFLE, "UPDATE t SET k = k + 1 WHERE id % 4 = 0".into(), [6_000, 0, 0]),
    ];
    for (number, (settings, sql, wanted)) in cases.into_iter().enumerate() {
        let ran = Ended::from(site.start(&["sql", &format!("{settings} {sql}"), "--job-id", &format!("j{number}")]));
        assert_eq!((ran.code, counts(ran.noted("the changes were stored by"))), (Some(0), wanted), "{sql}");
        // A small upsert shuffles only the rows that match, which are too few for a second task.
        assert_eq!(ran.errors.contains("stored by 1 tasks"), number == 1, "{sql}: {ran:?}");
        assert_tidy(&site);
    }
    assert_eq!(site.sandbox.rows(FINGERPRINT), ["12000 143988000 18440"]);

    let source = site.sandbox.root("s").to_string();
    let ran = Ended::from(site.start(&[
        "merge",
        "t",
        "--source",
        &source,
        "--on",
        "id",
        "--sequence-by",
        "p",
        "--set",
        "spark.sql.autoBroadcastJoinThreshold=-1",
    ]));
    assert_eq!(counts(ran.noted("was stored by its tasks")), [12_000, 12_000, 0]);
    assert_eq!(site.sandbox.rows(FINGERPRINT), ["24000 287988000 24000"]);
}

#[test]
fn the_rows_that_a_sparse_source_misses_are_not_shuffled() {
    const KEYS: &str = "shuffled only the rows that match";
    let mut site = Site::new(2, "1gb");
    site.sandbox.job(
        "CREATE TABLE t PARTITIONED BY (p) AS SELECT nullif(id, 20) AS id, 0L AS k, id % 32 AS p, '' AS pad FROM range(40000);
         CREATE TABLE s AS SELECT nullif(id, 20) AS id, 1L AS k, id % 32 AS p, repeat('x', 100) AS pad FROM range(0, 42000, 20)",
    );
    // The source's keys are over the threshold, and its rows are over eight times as much.
    let merge = |clauses: &str| {
        let settings = "SET spark.sql.autoBroadcastJoinThreshold = 8192";
        site.sql(&format!("{settings}; MERGE INTO t USING {clauses}"))
    };
    let ran = merge("(SELECT id FROM s) s ON t.id = s.id WHEN MATCHED THEN UPDATE SET k = k + 10");
    assert_eq!(counts(ran.noted("the changes were stored by")), [1_999, 0, 0]);
    assert!(!ran.errors.contains("join on") && !ran.errors.contains(KEYS), "{ran:?}");
    let ran = merge("s ON t.id <=> s.id WHEN MATCHED THEN UPDATE SET k = t.k + s.k, pad = s.pad");
    assert_eq!(counts(ran.noted(KEYS)), [2_000, 0, 0]);
    let ran = merge("s ON t.id = s.id WHEN MATCHED THEN UPDATE SET k = t.k + s.k WHEN NOT MATCHED THEN INSERT *");
    assert_eq!(counts(ran.noted(KEYS)), [1_999, 101, 0]);
    // This one needs the rows that match nothing.
    let ran = merge("s ON t.id <=> s.id WHEN NOT MATCHED BY SOURCE THEN DELETE");
    assert_eq!((counts(&ran), ran.errors.contains(KEYS)), ([0, 0, 38_000], false));
    assert_eq!(site.sandbox.rows("SELECT count(*), sum(k), sum(length(pad)) FROM t"), ["2101 24090 210100"]);
}

#[test]
fn the_matches_of_one_row_meet_however_the_source_is_spread() {
    let mut site = Site::new(2, "1gb");
    site.table("t", 4_000, "id");
    // Key 7 is in every file, and so often that it would be split. Key 9 is in just two.
    site.table("skewed", 40_000, "CASE WHEN id % 10 < 9 THEN 7 ELSE id END");
    site.table("twice", 4_000, "CASE WHEN id = 3999 THEN 9 ELSE id END");
    for settings in [SHUFFLE, "SET spark.sql.autoBroadcastJoinThreshold = 20000;"] {
        for (on, shown) in [("t.id = s.k", "(id = 9)"), ("t.id < 12 AND t.id - s.k = 0", "(row ")] {
            let sql = format!("{settings} MERGE INTO t USING twice s ON {on} WHEN MATCHED THEN UPDATE SET k = s.id");
            assert_eq!(Ended::from(site.start(&["sql", &sql])).noted(shown).code, Some(4));
            assert_tidy(&site);
        }
    }
    let ran = site.sql(&format!("{SHUFFLE} MERGE INTO t USING skewed s ON t.id = s.k WHEN MATCHED THEN DELETE"));
    assert_eq!(counts(ran.noted("the changes were stored by")), [0, 0, 401]);
    assert_eq!(site.sandbox.rows("SELECT count(*), count(DISTINCT id) FROM t"), ["3599 3599"]);
}
