//! Holds dredge to the answers that Spark gave in `tests/spark`, whose README has the format.

use crate::cluster::Cluster;
use crate::sandbox::Sandbox;
use arrow::array::{Array, AsArray, RecordBatch};
use arrow::datatypes::DataType;
use dredge_common::{Kind, Result};
use dredge_coordinator::Outcome;
use dredge_coordinator::cluster::Client;
use dredge_proto::api::{SubmitRequest, submit_request::Command};
use dredge_worker::functions::{cast, spark_name};

/// The types of a result's columns, and its rows.
type Table = (Vec<String>, Vec<Vec<String>>);

struct Case {
    /// The statements before it.
    setup: String,
    /// What an expression is selected from; empty for a query.
    relation: String,
    sql: String,
    /// `None` if it must fail.
    answer: Option<String>,
}

fn cases(file: &str) -> Vec<Case> {
    let (mut cases, mut setup, mut relation) = (Vec::new(), String::new(), "");
    let text = std::fs::read_to_string(format!("tests/spark/{file}.txt")).unwrap();
    for line in text.lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
        if line.starts_with("SET ") || line.starts_with("CREATE ") {
            setup += &format!("{line};");
        } else if line.starts_with("FROM ") {
            relation = line;
        } else {
            let (sql, answer) =
                line.split_once(" ==> ").or(line.split_once(" =/=> ").map(|(sql, _)| (sql, "error"))).unwrap();
            let is_query =
                ["SELECT ", "WITH ", "VALUES "].iter().any(|start| sql.trim_start_matches('(').starts_with(start));
            let (relation, answer) =
                (if is_query { "" } else { relation }.into(), (answer != "error").then(|| answer.into()));
            cases.push(Case { setup: setup.clone(), relation, sql: sql.into(), answer });
        }
    }
    assert!(!cases.is_empty());
    cases
}

fn add_rows(batch: &RecordBatch, rows: &mut Vec<Vec<String>>) -> Result<()> {
    let texts =
        batch.columns().iter().map(|column| cast(column, &DataType::Utf8View, false)).collect::<Result<Vec<_>>>()?;
    let cell = |texts: &arrow::array::ArrayRef, row| {
        if texts.is_null(row) { "NULL" } else { texts.as_string_view().value(row) }.to_string()
    };
    rows.extend((0..batch.num_rows()).map(|row| texts.iter().map(|texts| cell(texts, row)).collect()));
    Ok(())
}

fn run(sandbox: &mut Sandbox, script: &str) -> Result<Table> {
    let (mut types, mut rows) = Table::default();
    let take = |outcome, _| {
        let Outcome::Rows(schema, mut batches) = outcome else { return Ok(()) };
        types = schema.fields().iter().map(|field| spark_name(field.data_type())).collect();
        batches.try_for_each(|batch| add_rows(&batch?, &mut rows))
    };
    match &sandbox.coordinator {
        None => sandbox.session.run(script, take)?,
        Some(url) => {
            let (command, warehouse) = (Some(Command::Sql(script.into())), sandbox.session.options.warehouse.clone());
            Client::new(url, &sandbox.session.resources.control, drop)?
                .run(SubmitRequest { command, warehouse, ..Default::default() }, take)?;
        }
    }
    Ok((types, rows))
}

/// Runs a query, or some expressions over one relation, and describes those whose answers are not Spark's.
fn differences(sandbox: &mut Sandbox, cases: &[Case]) -> Vec<String> {
    let Case { setup, relation, sql, .. } = &cases[0];
    let columns: Vec<String> =
        cases.iter().enumerate().map(|(number, case)| format!("{} AS c{number}", case.sql)).collect();
    let query = if relation.is_empty() { sql.clone() } else { format!("SELECT {} {relation}", columns.join(", ")) };
    let script = format!("{}{query}", setup.replace("CREATE ", "CREATE OR REPLACE "));
    let answers: Vec<String> = match run(sandbox, &script) {
        Err(_) if cases.len() > 1 => return cases.chunks(1).flat_map(|case| differences(sandbox, case)).collect(),
        Err(error) if cases[0].answer.is_none() && matches!(error.kind, Kind::Request | Kind::Data) => {
            return Vec::new();
        }
        Err(error) => vec![format!("{error:?}")],
        Ok((types, rows)) if relation.is_empty() => {
            let mut rows: Vec<String> = rows.iter().map(|row| row.join("; ")).collect();
            if !sql.contains("ORDER BY") {
                rows.sort();
            }
            vec![format!("{} [{}]", types.join(", "), rows.join(" | "))]
        }
        Ok((types, rows)) => {
            let values = |column: usize| rows.iter().map(|row| row[column].as_str()).collect::<Vec<_>>().join(" | ");
            types.iter().enumerate().map(|(column, kind)| format!("{kind} [{}]", values(column))).collect()
        }
    };
    let wrong = cases.iter().zip(answers).filter(|(case, answer)| case.answer.as_ref() != Some(answer));
    wrong
        .map(|(case, answer)| {
            format!("{}\n  wanted {}\n  gave   {answer}", case.sql, case.answer.as_deref().unwrap_or("an error"))
        })
        .collect()
}

fn check(files: &[&str], coordinator: Option<&str>) {
    let mut found = Vec::new();
    for file in files {
        let mut sandbox = Sandbox::on_disk();
        sandbox.coordinator = coordinator.map(String::from);
        let mut cases = cases(file);
        // What fails is tried in the process only. A cluster gets the expressions of a relation as one job.
        cases.retain(|case| coordinator.is_none() || case.answer.is_some());
        let shares_job = |a: &Case, b: &Case| {
            coordinator.is_some() && !a.relation.is_empty() && (&a.setup, &a.relation) == (&b.setup, &b.relation)
        };
        found.extend(cases.chunk_by(shares_job).flat_map(|cases| differences(&mut sandbox, cases)));
    }
    assert!(found.is_empty(), "{}", found.join("\n"));
}

const FILES: [&str; 5] = ["numbers", "strings", "times", "collections", "queries"];

#[test]
fn answers_are_sparks() {
    check(&FILES, None);
}

#[test]
fn a_cluster_gives_the_same_answers() {
    let cluster = Cluster::start(2, &[]);
    check(&FILES, Some(&cluster.url));
}
