//! Which files a run loads, and what it does to the table.

use super::{columns, expectation, ingest, land, state_files};
use crate::cluster::Cluster;
use crate::sandbox::Sandbox;
use arrow::array::{ArrayRef, Float64Array, Int32Array, Int64Array, RecordBatch};
use dredge_coordinator::ingest::{Ingest, OnFail};
use std::sync::Arc;

fn copy(sandbox: &Sandbox, rest: &str) -> String {
    format!("COPY INTO t FROM '{}' FILEFORMAT = {rest}", sandbox.root("landing"))
}

#[test]
fn each_file_is_loaded_once_through_log_clean_up() {
    let mut sandbox = Sandbox::in_memory();
    let job = ingest(&sandbox, "csv", &[("file_column", "Origin")]);
    assert_eq!(job.run(&sandbox.session).unwrap().result.notes["refresh"], "none");
    for ignored in ["_SUCCESS", ".a.csv.crc", "a.csv.part", "~$a.csv"] {
        land(&sandbox, ignored, "id\n99");
    }
    land(&sandbox, "0.csv", "");
    for id in (1..12).rev() {
        land(&sandbox, &format!("{id}.csv"), format!("id\n{id}"));
        assert_eq!(job.run(&sandbox.session).unwrap().result.num_inserted_rows, 1);
    }
    let old: Vec<String> = (0..10).map(|version| format!("_delta_log/{version:020}.json")).collect();
    sandbox.root("t").delete(&old).unwrap();
    assert_eq!(job.run(&sandbox.session).unwrap().result.version, None);
    land(&sandbox, "0.csv", "id\n0");
    assert_eq!(job.run(&sandbox.session).unwrap().result.version, Some(11));
    let is_own = "origin LIKE concat('%/landing/', id, '.csv')";
    assert_eq!(sandbox.rows(&format!("SELECT count(*), sum(id), bool_and({is_own}) FROM t")), ["12 66 true"]);
    assert_eq!(state_files(&sandbox, "t").len(), 1);
}

#[test]
fn batches_are_bounded_and_a_dry_run_writes_nothing() {
    let mut sandbox = Sandbox::in_memory();
    (0..5).for_each(|id| land(&sandbox, &format!("{id}.json"), format!("{{\"id\": {id}}}")));
    let job = ingest(&sandbox, "json", &[("max_files", "3"), ("max_bytes", "20")]);
    sandbox.session.options.dry_run = true;
    assert_eq!(job.run(&sandbox.session).unwrap().result.notes["refresh"], "append");
    assert_eq!(job.columns(&sandbox.session).unwrap().unwrap().to_string(), "(id BIGINT)");
    assert!(sandbox.root("t").list("").unwrap().is_empty());
    sandbox.session.options.dry_run = false;
    for (waiting, rows, has_more) in [(5, 2, true), (3, 2, true), (1, 1, false), (0, 0, false)] {
        assert_eq!(job.pending(&sandbox.session).unwrap(), waiting);
        let report = job.run(&sandbox.session).unwrap();
        assert_eq!((report.result.num_inserted_rows, report.has_more), (rows, has_more));
    }
}

#[test]
fn the_schema_grows_only_when_asked() {
    let mut sandbox = Sandbox::in_memory();
    land(&sandbox, "day=2030-01-02/a.json", r#"{"Order Id": 1, "geo": {"x": 1}}"#);
    sandbox.job(&copy(&sandbox, "JSON"));
    land(
        &sandbox,
        "day=2030-01-03/b.json",
        r#"{"order id": 2, "geo": {"x": 2, "y": true}, "note": "hi", "later": null}"#,
    );
    let error = sandbox.run(&copy(&sandbox, "JSON")).unwrap_err();
    assert!(error.message.contains("b.json") && error.message.contains("no column `note`"), "{error}");
    sandbox.job(&copy(&sandbox, "JSON COPY_OPTIONS ('mergeSchema' = 'true')"));
    assert_eq!(columns(&sandbox, "t"), "(Order Id BIGINT, geo STRUCT<x: BIGINT, y: BOOLEAN>, day DATE, note STRING)");
    land(&sandbox, "c.json", r#"{"order id": 3, "other": 1}"#);
    sandbox.job(&copy(&sandbox, "JSON FORMAT_OPTIONS (extra_columns = ignore)"));
    let rows = ["1 {x: 1, y: NULL} 2030-01-02 NULL", "2 {x: 2, y: true} 2030-01-03 hi", "3 NULL NULL NULL"];
    assert_eq!(sandbox.rows("SELECT * FROM t"), rows);
}

#[test]
fn copy_into_keeps_the_rules_of_its_table() {
    let mut sandbox = Sandbox::in_memory();
    let create = "CREATE OR REPLACE TABLE t (id INT NOT NULL, twice INT GENERATED ALWAYS AS (id * 2), s STRING)";
    sandbox.job(create);
    land(&sandbox, "a.csv", "s,id\nNA,1");
    land(&sandbox, "b.tsv", "s\tid\nb\t2");
    land(&sandbox, "c.txt", "s,id\nc,");
    sandbox.job(&copy(&sandbox, "CSV FILES = ('a.csv') FORMAT_OPTIONS ('nullValue' = 'NA')"));
    let tables = copy(&sandbox, "CSV PATTERN = '*.{csv,tsv}'");
    sandbox.job(&tables);
    assert_eq!(sandbox.rows("SELECT * FROM t"), ["1 2 NULL", "2 4 b"]);
    assert!(sandbox.run(&copy(&sandbox, "CSV")).unwrap_err().message.contains("NOT NULL"));
    assert_eq!(sandbox.job(&format!("{tables} COPY_OPTIONS ('force' = 'true')")).num_inserted_rows, 2);
    assert_eq!(sandbox.job(&format!("DELETE FROM t; {tables}")).num_inserted_rows, 0);
    assert_eq!(sandbox.job(&format!("{create}; {tables}")).num_inserted_rows, 2);
    let error = sandbox.run(&copy(&sandbox, "CSV FORMAT_OPTIONS ('delimeter' = ';')")).unwrap_err();
    assert!(error.message.contains("Did you mean `delimiter`"), "{error}");
}

#[test]
fn parquet_values_arrive_unchanged_or_not_at_all() {
    let mut sandbox = Sandbox::in_memory();
    let land_parquet = |sandbox: &Sandbox, name: &str, column: &str, values: ArrayRef| {
        let batch = RecordBatch::try_from_iter([(column, values)]).unwrap();
        let mut writer = parquet::arrow::ArrowWriter::try_new(Vec::new(), batch.schema(), None).unwrap();
        writer.write(&batch).unwrap();
        land(sandbox, name, writer.into_inner().unwrap());
    };
    land_parquet(&sandbox, "a", "id", Arc::new(Int32Array::from(vec![1])));
    land_parquet(&sandbox, "b", "ID", Arc::new(Int64Array::from(vec![1 << 40])));
    let statement = copy(&sandbox, "PARQUET");
    sandbox.job(&statement);
    land_parquet(&sandbox, "c", "id", Arc::new(Float64Array::from(vec![1.5])));
    let error = sandbox.run(&statement).unwrap_err();
    assert!(error.message.contains("landing/c") && error.message.contains("`id` is DOUBLE"), "{error}");
    land(&sandbox, "c", "PAR1, cut short");
    assert_eq!(sandbox.run(&statement).unwrap_err().kind.exit_code(), 4);
    assert_eq!(sandbox.rows("SELECT * FROM t"), ["1", "1099511627776"]);
}

#[test]
fn expectations_fail_drop_quarantine_and_warn() {
    let mut sandbox = Sandbox::in_memory();
    let mut job = ingest(&sandbox, "csv", &[("schema", "id INT, n INT"), ("on_malformed", "quarantine")]);
    job.target.partition_by = vec!["id".into()];
    job.target.expect = vec![
        expectation("known", "id < 100", OnFail::Fail),
        expectation("positive", "n > 0", OnFail::Quarantine),
        expectation("odd", "id % 2 = 1", OnFail::Drop),
        expectation("small", "n < 10", OnFail::Warn),
    ];
    land(&sandbox, "a.csv", "id,n\n1,50\n2,1\n3,\n4,-1\nx,1\n");
    let report = job.run(&sandbox.session).unwrap();
    let counts = r#"{"known":0,"malformed":1,"odd":2,"positive":2,"small":2}"#;
    assert_eq!(report.result.notes["expectations"], counts);
    let commit = sandbox.snapshot("t").log.commits([0]).next().unwrap().unwrap();
    assert_eq!(commit.info()["operationParameters"]["expectations"], counts);
    assert_eq!(sandbox.rows("SELECT * FROM t"), ["1 50"]);
    let set_aside = ["3 4 [positive, small]", "4 5 [positive, odd]", "NULL 6 [malformed]"];
    assert_eq!(sandbox.rows("SELECT id, _line, _failed_checks FROM t_quarantine"), set_aside);
    land(&sandbox, "b.csv", "id,n\n5,1\n101,1\n");
    let error = job.run(&sandbox.session).unwrap_err();
    assert!(
        error.message.contains("line 3 of") && error.message.contains("b.csv fails the expectation `known`"),
        "{error}"
    );
    assert_eq!(sandbox.snapshot("t").version, 0);
}

#[test]
fn a_full_refresh_needs_every_file_that_was_loaded() {
    let mut sandbox = Sandbox::in_memory();
    let job = ingest(&sandbox, "csv", &[("on_malformed", "quarantine")]);
    for (name, text) in [("a.csv", "id\n1"), ("b.csv", "id\nx")] {
        land(&sandbox, name, text);
        job.run(&sandbox.session).unwrap();
    }
    assert_eq!(sandbox.rows("SELECT _record FROM t_quarantine"), ["x"]);
    let refresh = Ingest { full_refresh: true, ..job.clone() };
    refresh.run(&sandbox.session).unwrap();
    assert_eq!(sandbox.rows("SELECT * FROM t"), ["1", "x"]);
    assert_eq!(sandbox.rows("SELECT count(*) FROM t_quarantine"), ["0"]);
    assert_eq!(refresh.run(&sandbox.session).unwrap().result.num_deleted_rows, 2);
    assert_eq!(job.run(&sandbox.session).unwrap().result.version, None);
    sandbox.root("landing").delete(&["a.csv"]).unwrap();
    let error = refresh.run(&sandbox.session).unwrap_err();
    assert!(error.kind.exit_code() == 2 && error.message.contains("landing/a.csv"), "{error}");
}

#[test]
fn a_project_can_be_moved_and_folders_are_told_apart() {
    let folder = tempfile::tempdir().unwrap();
    let at = |name: &str| Sandbox::at(folder.path().join(name).to_str().unwrap());
    let mut before = at("before");
    land(&before, "a.csv", "id\n1");
    before.job(&copy(&before, "CSV"));
    std::fs::rename(folder.path().join("before"), folder.path().join("after")).unwrap();
    let mut after = at("after");
    assert_eq!(after.job(&copy(&after, "CSV")).num_inserted_rows, 0);
    land(&at("other"), "a.csv", "id\n3");
    assert_eq!(after.job(&copy(&at("other"), "CSV")).num_inserted_rows, 1);
}

#[test]
fn a_cluster_loads_and_quarantines_the_same_rows() {
    let (cluster, mut sandbox) = (Cluster::start(1, &[]), Sandbox::on_disk());
    sandbox.coordinator = Some(cluster.url.clone());
    (0..4).for_each(|id| land(&sandbox, &format!("{id}.csv"), format!("id;x\n{id};0,5\nbad\n")));
    let statement = copy(&sandbox, "CSV FORMAT_OPTIONS (decimal_comma = true, on_malformed = quarantine)");
    assert!(sandbox.job(&format!("SET dredge.taskSize = 30; {statement}")).tasks > 1);
    assert_eq!(sandbox.job(&statement).version, None);
    assert_eq!(sandbox.rows("SELECT count(*), sum(id), sum(x) FROM t"), ["4 6 2.0"]);
    assert_eq!(sandbox.rows("SELECT count(DISTINCT _file), count(*) FROM t_quarantine"), ["4 4"]);
}
