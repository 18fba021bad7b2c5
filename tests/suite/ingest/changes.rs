//! A log of changes adds up to the same table in any order and in any batches.

use super::{columns, expectation, named, state_files};
use crate::sandbox::Sandbox;
use dredge_common::Result;
use dredge_coordinator::Outcome;
use dredge_coordinator::ingest::{ApplyChanges, OnFail, Target, failures};
use dredge_coordinator::job::JobResult;
use dredge_proto::api::{Merge, SubmitRequest, submit_request::Command};
use rand::{Rng, SeedableRng, rngs::StdRng};
use std::collections::BTreeMap;

/// From the table `log` into `t`.
pub fn apply(keeps_history: bool) -> ApplyChanges {
    ApplyChanges {
        target: Target::new(named("t")),
        from: named("log"),
        keys: vec!["id".into()],
        sequence_by: "seq".into(),
        delete_when: Some("op = 'D'".into()),
        except: vec!["op".into()],
        keeps_history,
        full_refresh: false,
    }
}

/// `dredge merge` of a CSV file into `t`.
pub fn merge(sandbox: &mut Sandbox, name: &str, text: &str) -> Result<JobResult> {
    sandbox.root(name).put(text.to_string().into())?;
    let (source, mut result) = (sandbox.root(name).to_string(), JobResult::default());
    let (sequence_by, delete_when) = (Some("seq".into()), Some("op = 'D'".into()));
    let command = Some(Command::Merge(Merge { table: "t".into(), source, on: "id".into(), sequence_by, delete_when }));
    sandbox.session.run_command(&SubmitRequest { command, ..Default::default() }, |outcome, _| {
        if let Outcome::Job(job) = outcome {
            result = job;
        }
        Ok(())
    })?;
    Ok(result)
}

/// `events` says, by key and sequence, whether there is a deletion.
fn expected(events: &BTreeMap<(String, u32), bool>, keeps_history: bool) -> Vec<String> {
    let row = |((key, seq), _): (&(String, u32), &bool)| {
        let next = events.range((key.clone(), seq + 1)..).next().filter(|((other, _), _)| other == key);
        match next.map(|((_, end), _)| end.to_string()) {
            end if keeps_history => Some(format!("{key} {seq} v{seq} {seq} {}", end.unwrap_or("NULL".into()))),
            end => end.is_none().then(|| format!("{key} {seq} v{seq}")),
        }
    };
    let mut rows: Vec<String> = events.iter().filter(|(_, is_deletion)| !**is_deletion).filter_map(row).collect();
    rows.sort();
    rows
}

#[test]
fn late_and_repeated_events_add_up_like_ordered_ones() {
    for (seed, keeps_history) in [(1, false), (2, true), (3, false), (4, true)] {
        let (mut sandbox, mut random, mut events) =
            (Sandbox::in_memory(), StdRng::seed_from_u64(seed), BTreeMap::new());
        sandbox.job("CREATE TABLE log (id INT, part STRING, seq INT, v STRING, op STRING)");
        let job = ApplyChanges { keys: vec!["id".into(), "part".into()], ..apply(keeps_history) };
        for batch in 0..8 {
            let event = |_| {
                let (id, part) = (["1", "11", "NULL"][random.random_range(0..3)], random.random_range(1..3));
                let (seq, is_deletion) = (random.random_range(0..14), random.random_bool(0.35));
                *events.entry((format!("{id} {part}"), seq)).or_default() |= is_deletion;
                format!(
                    "({id}, '{part}', {seq}, {})",
                    if is_deletion { "NULL, 'D'".into() } else { format!("'v{seq}', 'U'") }
                )
            };
            sandbox.job(&format!("INSERT INTO log VALUES {}", (0..7).map(event).collect::<Vec<_>>().join(", ")));
            assert_eq!(
                job.run(&sandbox.session).unwrap().result.notes["refresh"],
                if batch == 0 { "full" } else { "merge" }
            );
            assert_eq!(sandbox.rows("SELECT * FROM t"), expected(&events, keeps_history), "seed {seed}, batch {batch}");
        }
        assert_eq!(state_files(&sandbox, "t").len(), 2);
        ApplyChanges { full_refresh: true, ..job }.run(&sandbox.session).unwrap();
        assert_eq!(sandbox.rows("SELECT * FROM t"), expected(&events, keeps_history), "seed {seed}");
    }
}

#[test]
fn anything_but_new_events_rebuilds_and_optimize_is_no_work() {
    let mut sandbox = Sandbox::in_memory();
    sandbox.job("CREATE TABLE log AS SELECT 1 AS id, 1 AS seq, 'U' AS op");
    let steps = [
        ("INSERT INTO log VALUES (2, 1, 'U')", "full", vec!["1 1", "2 1"]),
        ("OPTIMIZE log", "none", vec!["1 1", "2 1"]),
        ("INSERT INTO log VALUES (1, 2, 'D'); OPTIMIZE log", "merge", vec!["2 1"]),
        ("DELETE FROM log WHERE op = 'D'", "full", vec!["1 1", "2 1"]),
        ("INSERT INTO log VALUES (1, 2, 'U')", "merge", vec!["1 2", "2 1"]),
        ("DELETE FROM t", "full", vec!["1 2", "2 1"]),
        ("CREATE OR REPLACE TABLE log AS SELECT 3 AS id, 1 AS seq, 'U' AS op, 'x' AS New", "full", vec!["3 1 x"]),
    ];
    for (statement, refresh, rows) in steps {
        sandbox.job(statement);
        let report = apply(false).run(&sandbox.session).unwrap();
        assert_eq!(
            (report.result.notes["refresh"].as_str(), report.result.version.is_some()),
            (refresh, refresh != "none"),
            "{statement}"
        );
        assert_eq!(sandbox.rows("SELECT * FROM t"), rows, "{statement}");
    }
    assert_eq!(columns(&sandbox, "t"), "(id INT, seq INT, New STRING)");
}

#[test]
fn expectations_spare_deletions_and_an_erasure_reaches_the_quarantine() {
    let mut sandbox = Sandbox::in_memory();
    sandbox.job(
        "CREATE TABLE log (id INT, seq INT, n INT, op STRING); INSERT INTO log VALUES (1, 1, 5, 'U'), (2, 1, 5, 'U')",
    );
    let mut job = apply(false);
    job.target.expect = vec![expectation("positive", "n > 0", OnFail::Quarantine)];
    job.run(&sandbox.session).unwrap();
    sandbox.job("INSERT INTO log VALUES (1, 2, NULL, 'D'), (2, 2, -1, 'U')");
    assert_eq!(failures(&job.run(&sandbox.session).unwrap().result)["positive"], 1);
    assert_eq!(sandbox.rows("SELECT * FROM t"), ["2 1 5"]);
    assert_eq!(sandbox.rows("SELECT * FROM t_quarantine"), ["2 2 -1 U [positive]"]);
    sandbox.job("DELETE FROM log WHERE id = 2");
    job.run(&sandbox.session).unwrap();
    assert_eq!(sandbox.rows("SELECT id FROM t UNION ALL SELECT id FROM t_quarantine"), [""; 0]);
    sandbox.job("INSERT INTO log VALUES (3, NULL, 1, 'U')");
    assert!(job.run(&sandbox.session).unwrap_err().message.contains("has no `seq`"));
}

#[test]
fn a_table_with_other_rows_is_not_taken_over() {
    let mut sandbox = Sandbox::in_memory();
    sandbox.job("CREATE TABLE log AS SELECT 1 AS id, 1 AS seq, 'U' AS op; CREATE TABLE t AS SELECT 7 AS id, 1 AS seq");
    assert!(apply(false).run(&sandbox.session).unwrap_err().message.contains("full refresh"));
    let misspelled = ApplyChanges { keys: vec!["idd".into()], ..apply(false) };
    assert!(misspelled.run(&sandbox.session).unwrap_err().message.contains("Did you mean `id`"));
}

#[test]
fn merge_remembers_a_deleted_key_without_keeping_it() {
    let mut sandbox = Sandbox::in_memory();
    sandbox.job("CREATE TABLE t (id STRING, seq TIMESTAMP)");
    let file = |day: u32, op: &str| format!("id,seq,op\nada@example.com,2030-01-0{day} 00:00:00,{op}");
    merge(&mut sandbox, "a.csv", &file(1, "U")).unwrap();
    assert_eq!(merge(&mut sandbox, "a.csv", &file(5, "D")).unwrap().num_deleted_rows, 1);
    for (day, op) in [(3, "U"), (5, "U"), (5, "D"), (2, "D")] {
        assert_eq!(merge(&mut sandbox, "a.csv", &file(day, op)).unwrap().version, None, "{day} {op}");
    }
    let state = sandbox.root("t").join("_dredge/state");
    let remembered = sandbox.rows(&format!("SELECT * FROM parquet.`{state}`"));
    assert!(remembered.len() == 1 && !remembered[0].contains("example"), "{remembered:?}");
    assert_eq!(merge(&mut sandbox, "a.csv", &file(6, "U")).unwrap().num_inserted_rows, 1);
}
