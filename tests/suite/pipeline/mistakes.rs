//! A mistake in the file is reported with its line, before anything runs.

use super::request;
use crate::sandbox::Sandbox;
use dredge_common::Kind;
use dredge_proto::api::{Backfill, SubmitRequest, submit_request::Command};

/// Lines 1 to 3.
const SOUND: &str = "tables:\n  first:\n    sql: SELECT id, day FROM raw\n";

#[test]
fn each_mistake_has_its_line() {
    let cases = [
        ("  t:\n    sql: SELECT 1 AS a\n    partiton_by: [a]", 6, "Did you mean `partition_by`?"),
        ("tabels: {}", 4, "Did you mean `tables`?"),
        ("  t:\n    sql: |\n      SELECT id\n\n      FROM frist", 8, "Did you mean `first`?"),
        ("  t:\n    sql: >\n      SELECT id,\n        day,\n      dya FROM first", 8, "no column `dya`"),
        ("  t:\n    sql: SELECT id,\n      nope(day) AS x\n      FROM first", 6, "no function `nope`"),
        ("  t:\n    sql: |\n      SELECT id\n      FROM first WHERE )", 7, "syntax error"),
        ("  a: {sql: SELECT * FROM b}\n  b: {sql: SELECT * FROM a}", 4, "cycle: a reads b reads a"),
        ("  a:\n    sql: SELECT * FROM a", 5, "cycle: a reads a"),
        ("  t:\n    sql: SELECT id FROM first\n    partition_by: [day]", 6, "`day`"),
        ("  t:\n    sql: SELECT * FROM first\n    partition_by: day\n    zorder_by: day", 7, "partition column"),
        ("  t:\n    sql: SELECT * FROM first\n    expect:\n      - {name: x, check: idd > 0}", 7, "no column `idd`"),
        ("  t:\n    sql: SELECT * FROM first\n    expect:\n      - {name: x, check: id}", 7, "not true or false"),
        ("  t:\n    sql: SELECT * FROM first\n    expect:\n      - {name: x, check: id IN (1, 2)}", 7, "quote a value"),
        ("  t:\n    sql: SELECT * FROM first\n    expect: [{name: x, check: id > 0, on_fail: skip}]", 6, "not `skip`"),
        ("  t:\n    sql: SELECT rand() AS r\n    expect: [{name: x, check: r > 0, on_fail: quarantine}]", 5, "random"),
        ("  t:\n    sql: SELECT max(id) FROM first", 5, "rename it with AS"),
        ("  t:\n    sql: DELETE FROM first", 5, "takes a query"),
        ("  t:\n    sql: SELECT 1 AS a; SELECT 2 AS a", 5, "exactly one query"),
        ("  t:\n    sql:", 5, "has no value"),
        ("  t:\n    partition_by: [a]", 4, "exactly one of"),
        ("  first: {sql: SELECT 1 AS a}", 4, "given twice, first on line 2"),
        ("  First: {sql: SELECT 1 AS a}", 4, "would both write"),
        ("  ../t: {sql: SELECT 1 AS a}", 4, "cannot name a table"),
        ("  t:\n\tsql: SELECT 1", 5, "not YAML"),
        ("  t: &a {sql: SELECT 1 AS a}\n  u: *a", 4, "anchors"),
        ("  t:\n    sql: SELECT 1 AS a\n    properties: {delta.apendOnly: true}", 6, "`delta.appendOnly`"),
        ("  t:\n    apply_changes:\n      from: first\n      keys: [id]\n      sequence_by: seq", 8, "`seq`"),
    ];
    let mut lake = Sandbox::in_memory();
    lake.job("CREATE TABLE raw (id INT, day DATE)");
    for (rest, line, cause) in cases {
        let error = lake.try_backfill(request(&format!("{SOUND}{rest}\n"))).unwrap_err();
        let is_right = error.message.starts_with(&format!("p.yaml, line {line}: ")) && error.message.contains(cause);
        assert!(error.kind == Kind::Request && is_right, "{rest}\n{error}");
    }
    for flags in [
        Backfill { select: vec!["frist".into()], ..request(SOUND) },
        Backfill { predicate: Some("month = 3".into()), ..request(SOUND) },
        Backfill { predicate: Some("true) OR (true".into()), ..request(SOUND) },
        Backfill { predicate: Some("id = 3".into()), full_refresh: true, ..request(SOUND) },
        request(""),
        request("- a list"),
    ] {
        assert_eq!(lake.try_backfill(flags.clone()).unwrap_err().kind, Kind::Request, "{flags:?}");
    }
    assert!(lake.root("first").list("").unwrap().is_empty());
}

#[test]
fn the_graph_follows_from_the_request_alone() {
    let pipeline = "
tables:
  gold: {sql: 'WITH x AS (SELECT * FROM Silver) SELECT * FROM x WHERE id IN (SELECT id FROM db.keys)'}
  silver: {sql: SELECT * FROM bronze, expect: [{name: a, check: id > 0, on_fail: quarantine}]}
  bronze: {from: {path: landing, format: json}}";
    let request = SubmitRequest { command: Some(Command::Backfill(request(pipeline))), ..Default::default() };
    let nodes = dredge_coordinator::pipeline::graph(&request);
    let shown: Vec<String> =
        nodes.iter().map(|node| format!("{} {} {}", node.name, node.kind, node.inputs.join("+"))).collect();
    let expected = [
        "bronze ingest ",
        "silver sql bronze",
        "db.keys external ",
        "gold sql silver+db.keys",
        "silver_quarantine quarantine silver",
    ];
    assert_eq!(shown, expected);
}
