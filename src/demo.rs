//! `dredge demo`: the three jobs, on made-up orders.

use crate::output::{self, Printer};
use crate::{encode, logs, progress};
use dredge_common::storage::Location;
use dredge_common::{Result, fail};
use dredge_coordinator::log::{Snapshot, properties};
use dredge_coordinator::sql::TableName;
use dredge_coordinator::{Outcome, Session, pipeline};
use dredge_proto::api::Backfill;

/// Marks a table or a pipeline file as the demo's own, and so as safe to replace.
const MARK: &str = "dredge.demo";
const FILE: &str = "demo.yaml";
const LANDING: &str = "demo-landing";
const TABLES: [&str; 4] = ["bronze", "silver", "silver_quarantine", "gold"];

const ORDERS: &str = "
SELECT id, pmod(xxhash64(id), 100000) AS customer, pmod(xxhash64(id + 1), 5000) AS product,
       CAST(date_add(DATE '2030-01-01', CAST(id DIV 6000 AS INT)) AS STRING) AS day,
       pmod(xxhash64(id + 2), 20000) - 20 AS cents, 'Open' AS status
FROM range(2000000)";

const PIPELINE: &str = "warehouse: .
tables:
  bronze:
    from: {path: demo-landing, format: parquet}
    properties: {dredge.demo: true, delta.targetFileSize: 1mb}
  silver:
    sql: |
      SELECT id, customer, product, CAST(day AS DATE) AS day,
             CAST(cents * 0.01 AS DECIMAL(9,2)) AS amount, lower(status) AS status
      FROM bronze
    expect:
      - {name: positive, check: amount > 0, on_fail: quarantine}
    properties: {dredge.demo: true, delta.targetFileSize: 1mb}
  gold:
    sql: SELECT day, status, count(*) AS orders, sum(amount) AS revenue FROM silver GROUP BY day, status
    properties: {dredge.demo: true}
";

const MERGE: &str = "MERGE INTO bronze t
USING (SELECT id FROM range(1800000, 2050000, 10)) s ON t.id = s.id
WHEN MATCHED THEN UPDATE SET status = 'Shipped'
WHEN NOT MATCHED THEN INSERT VALUES (s.id, s.id % 100000, s.id % 5000, '2030-12-01', 999, 'Open')";

const ZORDER: &str = "OPTIMIZE silver ZORDER BY (customer, product)";

/// Removes what an earlier demo has left, and refuses to touch anything else.
fn clear(session: &mut Session, folder: &Location) -> Result<()> {
    let file = folder.join(FILE);
    if file.read_if_present()?.is_some_and(|text| !String::from_utf8_lossy(&text).contains(MARK)) {
        fail!(Request, "{file} is a file that the demo did not make; give the demo another folder");
    }
    let mut drops = String::new();
    for name in TABLES {
        let root = session.locate(&TableName::Named(vec![name.into()]))?;
        let Some(table) = Snapshot::load(&root, None)? else { continue };
        if !properties::is_on(&table.definition.metadata, MARK) {
            fail!(Request, "{root} is a table that the demo did not make; give the demo another folder");
        }
        drops += &format!("DROP TABLE {name};");
    }
    if drops.is_empty() { Ok(()) } else { session.run(&drops, |_, _| Ok(())) }
}

/// Writes the landing file and the pipeline's.
fn prepare(session: &mut Session, folder: &Location) -> Result<Backfill> {
    session.run(ORDERS, |outcome, _| {
        let Outcome::Rows(schema, batches) = outcome else { return Ok(()) };
        let mut upload = folder.join(LANDING).join("orders.parquet").upload()?;
        encode::parquet(&schema, batches, &mut upload).and_then(|()| upload.finish())
    })?;
    folder.join(FILE).put(PIPELINE.into())?;
    // The folder may be in a cloud, where no relative path starts.
    let landing = serde_json::to_string(&folder.join(LANDING).to_string())?;
    Ok(Backfill { pipeline: PIPELINE.replace(LANDING, &landing), name: FILE.into(), ..Backfill::default() })
}

/// How many files a statement about one customer has to read, and how many there are.
fn lookup(session: &mut Session) -> Result<String> {
    let mut text = String::new();
    session.options.dry_run = true;
    session.run("DELETE FROM silver WHERE customer = 4242", |outcome, _| {
        if let Outcome::Job(result) = outcome {
            text = format!("{} of {} files", result.files_read, result.files_read + result.files_skipped);
        }
        Ok(())
    })?;
    session.options.dry_run = false;
    Ok(text)
}

pub fn run(session: &mut Session, dir: &str, printer: &mut Printer) -> Result<()> {
    if session.options.dry_run {
        fail!(Request, "the demo has to write its sample data, so it has no --dry-run");
    }
    let folder = session.resources.stores.locate(dir)?;
    session.options.warehouse = folder.to_string();
    session.options.tables.clear();
    // It starts afresh each time, and under an id its second backfill would be a repeat of the first.
    session.options.job_id = None;
    clear(session, &folder)?;
    let is_for_people = printer.is_for_people();
    let say = |text: String| match is_for_people {
        true => _ = output::write(format!("{text}\n").as_bytes()),
        false => logs::note(&text),
    };
    say(format!(
        "# Sample data: two million raw orders in {dir}/{LANDING}, and the pipeline {dir}/{FILE}\n\n{PIPELINE}"
    ));
    let request = prepare(session, &folder)?;
    say(format!("# Backfill: bronze to silver to gold\n\ndredge backfill {dir}/{FILE}\n"));
    pipeline::run(session, &request, |outcome, _| printer.print(outcome, false))?;
    say(format!(
        "\n# MERGE: recent orders ship, and new ones arrive. Old files are skipped, and unchanged columns copied\n\n{MERGE}\n"
    ));
    session.run(MERGE, |outcome, _| printer.print(outcome, false))?;
    say("\n# The same backfill again: only what changed is computed\n".into());
    pipeline::run(session, &request, |outcome, _| printer.print(outcome, false))?;
    let before = lookup(session)?;
    say(format!("\n# Z-order: cluster by customer and product\n\n{ZORDER}\n"));
    session.run(ZORDER, |outcome, is_last| printer.print(outcome, is_last))?;
    let after = lookup(session)?;
    progress::clear();
    say(format!("\nLooking up one customer read {before} before the Z-order, and reads {after} now."));
    say(format!("Try: dredge sql --warehouse {dir} 'SELECT status, count(*) FROM silver GROUP BY status'"));
    Ok(())
}
