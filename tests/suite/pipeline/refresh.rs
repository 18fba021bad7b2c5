//! Which refresh a SQL table gets, and what it leaves alone.

use super::request;
use crate::sandbox::Sandbox;
use dredge_common::Kind;
use dredge_proto::api::Backfill;

const HOPS: &str = "
tables:
  gold:
    sql: SELECT day, sum(amount) AS Total FROM silver GROUP BY day
  silver:
    sql: |
      WITH raw AS (SELECT * FROM raw) -- a name may hide itself; a comment may end the text
      SELECT id, day, amount FROM raw; -- like this
    partition_by: [day]
";

fn lake() -> Sandbox {
    let mut lake = Sandbox::in_memory();
    lake.job(
        "CREATE TABLE raw AS SELECT CAST(id AS INT) AS id, CAST(id % 3 AS INT) AS day, 10 AS amount FROM range(6)",
    );
    lake
}

fn paths(lake: &Sandbox, table: &str, folder: &str) -> Vec<String> {
    lake.snapshot(table).files.iter().map(|add| add.path.clone()).filter(|path| path.starts_with(folder)).collect()
}

#[test]
fn each_change_upstream_gets_the_cheapest_refresh() {
    let mut lake = lake();
    assert_eq!(lake.backfill(HOPS).ways(), "gold=full silver=full");
    assert_eq!(lake.snapshot("gold").definition.shape.schema.0[1].name, "Total");
    assert!(!lake.backfill(HOPS).has_committed());

    lake.job("INSERT INTO raw VALUES (6, 0, 5)");
    let ran = lake.backfill(HOPS);
    assert_eq!(ran.ways(), "gold=groups silver=append");
    assert_eq!((ran.of("silver").num_inserted_rows, ran.of("gold").num_inserted_rows), (1, 1));
    assert_eq!(ran.of("gold").files_skipped, 2, "only one partition of silver is read");

    lake.job("OPTIMIZE raw; OPTIMIZE silver");
    assert!(!lake.backfill(HOPS).has_committed());

    let untouched = paths(&lake, "silver", "day=0");
    lake.job("DELETE FROM raw WHERE id = 1; UPDATE raw SET amount = 1 WHERE id = 2");
    assert_eq!(lake.backfill(HOPS).ways(), "gold=groups silver=partitions");
    assert_eq!(paths(&lake, "silver", "day=0"), untouched);
    assert_eq!(lake.rows("SELECT * FROM gold"), ["0 25", "1 10", "2 11"]);

    assert!(!lake.backfill(&HOPS.replace("SELECT id,", "select  ID,").replace("ID,", "id,")).has_committed());
    let ran = lake.backfill(&HOPS.replace("day, amount FROM", "day, -amount AS amount FROM"));
    assert_eq!(ran.ways(), "gold=full silver=full");
    assert_eq!(ran.of("gold").notes["reason"], "silver was rebuilt");
}

#[test]
fn what_cannot_be_followed_is_recomputed_with_the_reason() {
    let mut lake = lake();
    let reason = |lake: &mut Sandbox| {
        let ran = lake.backfill(HOPS);
        assert_eq!(lake.rows("SELECT * FROM silver"), lake.rows("SELECT id, day, amount FROM raw"));
        format!("{}: {}", ran.of("silver").notes["refresh"], ran.of("silver").notes["reason"])
    };
    lake.backfill(HOPS);
    lake.job("DELETE FROM raw WHERE id = 1");
    lake.drop_old_files("raw");
    assert_eq!(reason(&mut lake), "full: raw has had the history needed vacuumed");
    lake.job("INSERT INTO raw VALUES (7, 1, 1); INSERT INTO raw VALUES (8, 1, 1)");
    lake.clean_log("raw");
    assert_eq!(reason(&mut lake), "full: raw has had the history needed cleaned from its log");
    ["raw", "silver", "gold"].iter().for_each(|table| lake.clean_log(table));
    assert_eq!(reason(&mut lake), "none: nothing is new");
    lake.job("INSERT INTO raw VALUES (9, 1, 1)");
    assert_eq!(reason(&mut lake), "append: new rows in raw");
    lake.job("DELETE FROM silver WHERE id = 9");
    assert_eq!(reason(&mut lake), "full: its rows were changed or restored outside the pipeline");

    for value in ["current_date()", "rand()", "uuid()"] {
        let pipeline = format!("tables: {{odd: {{sql: 'SELECT id, {value} AS v FROM raw'}}}}");
        lake.backfill(&pipeline);
        assert_eq!(lake.backfill(&pipeline).of("odd").notes["reason"], "its query is not deterministic");
    }
}

#[test]
fn keys_of_every_type_find_their_rows() {
    let mut lake = Sandbox::in_memory();
    lake.job("CREATE TABLE raw (n INT, s STRING, t TIMESTAMP, d DECIMAL(9,3), b BOOLEAN, l BIGINT, z TIMESTAMP_NTZ)");
    let keys = ["s", "t", "d", "b", "l", "z"];
    let table = |key: &str| format!("  by_{key}: {{sql: 'SELECT {key}, count(*) AS n FROM raw GROUP BY 1'}}\n");
    let pipeline = format!(
        "tables:\n{}  parts: {{sql: 'SELECT s, count(*) AS n FROM raw GROUP BY 1', partition_by: s}}",
        keys.map(table).concat()
    );
    let insert = r"INSERT INTO raw VALUES (1, 'a\'\\\n;', '1890-01-01 01:02:03.000004', -0.05, true, -9223372036854775807 - 1,
                   CAST('2030-03-31 02:30:00' AS TIMESTAMP_NTZ)), (2, '', NULL, NULL, NULL, NULL, NULL)";
    lake.job(&format!("SET TIME ZONE 'Europe/Paris'; {insert}"));
    lake.backfill(&pipeline);
    lake.job(insert);
    let ran = lake.backfill(&pipeline);
    for table in keys.map(|key| format!("by_{key}")).into_iter().chain(["parts".into()]) {
        assert_ne!(ran.of(&table).notes["refresh"], "full", "{:?}", ran.of(&table));
        assert_eq!(lake.rows(&format!("SELECT n FROM {table}")), ["2", "2"], "{table}");
    }
}

#[test]
fn very_many_keys_become_a_range() {
    let mut lake = Sandbox::in_memory();
    let pipeline = "tables: {counts: {sql: 'SELECT id, count(*) AS n FROM raw GROUP BY id'}}";
    lake.job("CREATE TABLE raw AS SELECT id FROM range(100)");
    lake.backfill(pipeline);
    lake.job("INSERT INTO raw SELECT id FROM range(1000, 4000)");
    assert_eq!(lake.backfill(pipeline).ways(), "counts=groups");
    lake.job("INSERT INTO raw SELECT id FROM range(4000)");
    assert_eq!(lake.backfill(pipeline).ways(), "counts=full");
    assert_eq!(lake.rows("SELECT count(*), sum(n) FROM counts"), ["4000 7100"]);
}

#[test]
fn a_condition_never_meets_rows_that_the_query_leaves_out() {
    let mut lake = Sandbox::in_memory();
    let pipeline = "
tables:
  numbers:
    sql: SELECT CAST(text AS INT) AS n FROM raw WHERE text RLIKE '^[0-9]+$'
    expect: [{name: small, check: n < 5, on_fail: quarantine}]";
    lake.job("CREATE TABLE raw AS SELECT * FROM VALUES ('1'), ('x'), ('2'), ('7') AS v(text)");
    lake.backfill(pipeline);
    lake.job("DELETE FROM raw WHERE text = '1'");
    assert_eq!(lake.backfill(pipeline).ways(), "numbers=groups");
    assert_eq!(lake.reprocess(pipeline, "n = 2").ways(), "numbers=slice");
    assert_eq!(lake.rows("SELECT n FROM numbers UNION ALL SELECT -n FROM numbers_quarantine"), ["-7", "2"]);
}

#[test]
fn a_slice_is_replaced_and_the_rest_waits() {
    let mut lake = lake();
    let pipeline = format!("{HOPS}  grand:\n    sql: SELECT sum(total) AS total FROM gold\n");
    lake.backfill(&pipeline);
    lake.job("INSERT INTO raw VALUES (6, 0, 1), (7, 1, 1)");
    let (version, untouched) = (lake.snapshot("silver").version, paths(&lake, "silver", "day=0"));
    assert_eq!(lake.reprocess(&pipeline, "day = 1").ways(), "gold=slice grand=full silver=slice");
    assert_eq!((lake.snapshot("silver").version, paths(&lake, "silver", "day=0")), (version + 1, untouched));
    assert_eq!(lake.rows("SELECT * FROM gold"), ["0 20", "1 21", "2 20"]);
    // The row that only the slice has seen is gone again.
    lake.job("DELETE FROM raw WHERE id = 7");
    assert_eq!(lake.backfill(&pipeline).of("silver").notes["refresh"], "partitions");
    assert_eq!(lake.rows("SELECT * FROM gold"), ["0 21", "1 20", "2 20"]);

    let fixed = pipeline.replace("day, amount FROM", "day, amount * 2 AS amount FROM");
    lake.reprocess(&fixed, "day = 2");
    let ran = lake.backfill(&fixed);
    assert!(!ran.has_committed() && ran.of("silver").notes["reason"].contains("outside (day = 2)"), "{ran:?}");
    assert_eq!(lake.rows("SELECT * FROM gold"), ["0 21", "1 20", "2 40"]);
    let ran =
        lake.try_backfill(Backfill { full_refresh: true, select: vec!["silver".into()], ..request(&fixed) }).unwrap();
    assert_eq!(
        (ran.ways().as_str(), ran.of("silver").notes["reason"].as_str()),
        ("gold=full grand=full silver=full", "--full-refresh")
    );
    assert_eq!(lake.rows("SELECT * FROM grand"), ["122"]);

    let wider =
        Backfill { predicate: Some("day = 2".into()), ..request(&fixed.replace("SELECT id,", "SELECT 1 AS one, id,")) };
    assert!(lake.try_backfill(wider).unwrap_err().message.contains("its columns changed"));
}

#[test]
fn expectations_count_and_set_rows_aside() {
    let mut lake = lake();
    let pipeline = "
tables:
  clean:
    sql: SELECT * FROM raw
    expect:
      - {name: positive, check: amount > 0, on_fail: quarantine}
      - {name: known, check: day < 2, on_fail: drop}
      - {name: even, check: id % 2 = 0, on_fail: warn}
      - {name: keyed, check: id IS NOT NULL}
  below: {sql: SELECT id FROM clean}
  beside: {sql: SELECT id FROM raw}";
    lake.job("INSERT INTO raw VALUES (6, 0, NULL), (7, 2, -1)");
    let counts = r#"{"even":4,"keyed":0,"known":3,"positive":2}"#;
    assert_eq!(lake.backfill(pipeline).of("clean").notes["expectations"], counts);
    let commit = lake.snapshot("clean").log.commits([0]).next().unwrap().unwrap();
    assert_eq!(commit.info()["operationParameters"]["expectations"], counts);
    assert_eq!(lake.rows("SELECT id FROM below"), ["0", "1", "3", "4"]);
    assert_eq!(
        lake.rows("SELECT id, _failed_checks FROM clean_quarantine"),
        ["6 [positive]", "7 [positive, known, even]"]
    );

    lake.job("UPDATE raw SET amount = 1 WHERE id = 6; INSERT INTO raw VALUES (NULL, 0, 1)");
    let error = lake.try_backfill(request(pipeline)).unwrap_err();
    assert!(
        error.kind == Kind::Data && error.message.contains("`keyed`") && error.message.contains("not run: below"),
        "{error}"
    );
    assert_eq!((lake.snapshot("clean").version, lake.snapshot("beside").version), (0, 1));
    lake.job("DELETE FROM raw WHERE id IS NULL");
    lake.backfill(pipeline);
    assert_eq!(lake.rows("SELECT id FROM below WHERE id > 4 UNION ALL SELECT -id FROM clean_quarantine"), ["-7", "6"]);
}

#[test]
fn a_dry_run_foresees_each_refresh_and_writes_nothing() {
    let mut lake = lake();
    let preview = |lake: &mut Sandbox| {
        let before = lake.root("").list("").unwrap();
        lake.session.options.dry_run = true;
        let foreseen = lake.backfill(HOPS).ways();
        lake.session.options.dry_run = false;
        assert_eq!(lake.root("").list("").unwrap(), before);
        assert_eq!(foreseen, lake.backfill(HOPS).ways());
        foreseen
    };
    assert_eq!(preview(&mut lake), "gold=full silver=full");
    assert_eq!(preview(&mut lake), "gold=none silver=none");
    lake.job("INSERT INTO raw VALUES (6, 0, 5)");
    assert_eq!(preview(&mut lake), "gold=groups silver=append");
    lake.job("DELETE FROM raw WHERE id = 0");
    assert_eq!(preview(&mut lake), "gold=groups silver=partitions");
}

#[test]
fn select_takes_the_tables_below_and_those_missing_above() {
    let mut lake = lake();
    let pipeline = format!("{HOPS}  other: {{sql: SELECT id FROM raw}}");
    let mut select =
        |table: &str| lake.try_backfill(Backfill { select: vec![table.into()], ..request(&pipeline) }).unwrap().ways();
    assert_eq!(select("GOLD"), "gold=full silver=full");
    assert_eq!(select("gold"), "gold=none");
    assert_eq!(select("silver"), "gold=none silver=none");
}
