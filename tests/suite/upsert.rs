//! `dredge merge` from text files: values are read as the table's types, or refused.

use crate::sandbox::Sandbox;
use dredge_common::Result;
use dredge_proto::api::{Merge, SubmitRequest, submit_request::Command};

/// The table's rows after the merge. It starts with the key '007'.
fn merged(name: &str, text: &str, sequence_by: Option<&str>) -> Result<Vec<String>> {
    let mut sandbox = Sandbox::in_memory();
    sandbox.job("CREATE TABLE t (id STRING, seq INT, amount DECIMAL(20,2)); INSERT INTO t VALUES ('007', 1, 0)");
    sandbox.root(name).put(text.to_string().into())?;
    let merge = Merge {
        table: "t".into(),
        source: sandbox.root(name).to_string(),
        on: "id".into(),
        sequence_by: sequence_by.map(String::from),
        delete_when: None,
    };
    sandbox
        .session
        .run_command(&SubmitRequest { command: Some(Command::Merge(merge)), ..Default::default() }, |_, _| Ok(()))?;
    Ok(sandbox.rows("SELECT * FROM t"))
}

#[test]
fn keys_order_and_digits_follow_the_table() {
    let expected = ["007 1 0.00", "7 10 12345678901234567.89"];
    let json = r#"{"ID": 7, "seq": "10", "amount": 12345678901234567.89} {"ID": "7", "seq": "9", "amount": 1}"#;
    assert_eq!(merged("s.json", json, Some("seq")).unwrap(), expected);
    let csv = "\u{feff}id;seq;amount\r\n7;010;12345678901234567.89\r\n;;\r\n  \r\n7;9;1\r\n";
    assert_eq!(merged("s.csv", csv, Some("seq")).unwrap(), expected);
}

#[test]
fn what_would_lose_or_double_a_row_is_refused() {
    let cases = [
        ("s.csv", "id,seq,amount\n1,1,\"2\n3,1,4\n", "line 2: a quote is never closed"),
        ("s.csv", "id,seq,amount\n1,1\n", "line 2: it has 2 fields"),
        ("s.csv", "id,seq,amount\n5,1,1\n5,2,2\n", "id = 5"),
        ("s.json", r#"{"id": "1", "seq": 1.7, "amount": 1}"#, "column `seq`"),
    ];
    for (name, text, cause) in cases {
        let error = merged(name, text, None).unwrap_err();
        assert!(error.kind.exit_code() == 4 && error.message.contains(cause), "{text}: {error:?}");
    }
}
