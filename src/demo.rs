//! `dredge demo`: the three jobs, on made-up orders.

use crate::output::Printer;
use crate::progress::Display;
use dredge_common::{Result, fail};
use dredge_coordinator::log::{Snapshot, properties};
use dredge_coordinator::sql::TableName;
use dredge_coordinator::{Outcome, Session};

/// Marks a table as the demo's own, and so as safe to replace.
const MARK: &str = "dredge.demo";

const LOAD: [(&str, &str); 3] = [
    (
        "Sample data: two million raw orders",
        "CREATE OR REPLACE TABLE bronze TBLPROPERTIES ('dredge.demo' = 'true') AS
SELECT id, pmod(xxhash64(id), 100000) AS customer, pmod(xxhash64(id + 1), 5000) AS product,
       CAST(date_add(DATE '2030-01-01', CAST(id DIV 6000 AS INT)) AS STRING) AS day,
       pmod(xxhash64(id + 2), 20000) - 200 AS cents, 'Open' AS status
FROM range(2000000)",
    ),
    (
        "Backfill: bronze to silver",
        "CREATE OR REPLACE TABLE silver TBLPROPERTIES ('dredge.demo' = 'true', 'delta.targetFileSize' = '1mb') AS
SELECT id, customer, product, CAST(day AS DATE) AS day,
       CAST(cents * 0.01 AS DECIMAL(9,2)) AS amount, lower(status) AS status
FROM bronze WHERE cents > 0",
    ),
    (
        "MERGE: recent orders ship, and new ones arrive. Old files are skipped, and unchanged columns copied",
        "MERGE INTO silver t
USING (SELECT id FROM range(1800000, 2050000, 10)) s ON t.id = s.id
WHEN MATCHED THEN UPDATE SET status = 'shipped'
WHEN NOT MATCHED THEN INSERT VALUES (s.id, s.id % 100000, s.id % 5000, DATE '2030-12-01', 9.99, 'open')",
    ),
];

const ZORDER: (&str, &str) =
    ("Z-order: cluster by customer and product", "OPTIMIZE silver ZORDER BY (customer, product)");

/// How many files a statement about one customer has to read, and how many there are.
fn lookup(session: &mut Session) -> Result<String> {
    let mut text = String::new();
    let job_id = session.options.job_id.take();
    session.options.dry_run = true;
    session.run("DELETE FROM silver WHERE customer = 4242", |outcome, _| {
        if let Outcome::Job(result) = outcome {
            text = format!("{} of {} files", result.files_read, result.files_read + result.files_skipped);
        }
        Ok(())
    })?;
    (session.options.job_id, session.options.dry_run) = (job_id, false);
    Ok(text)
}

pub fn run(session: &mut Session, dir: &str, printer: &mut Printer, display: &Display) -> Result<()> {
    if session.options.dry_run {
        fail!(Request, "the demo has to write its sample data, so it has no --dry-run");
    }
    session.options.warehouse = dir.into();
    session.options.tables.clear();
    for name in ["bronze", "silver"] {
        let root = session.locate(&TableName::Named(vec![name.into()]))?;
        if Snapshot::load(&root, None)?.is_some_and(|table| !properties::is_on(&table.definition.metadata, MARK)) {
            fail!(Request, "{root} is a table that the demo did not make; give the demo another folder");
        }
    }
    let is_for_people = printer.is_for_people();
    let say = |text: String| match is_for_people {
        true => _ = std::io::Write::write_all(&mut std::io::stdout(), format!("{text}\n").as_bytes()),
        false => display.note(&text),
    };
    let mut step = |session: &mut Session, (title, sql): (&str, &str)| {
        say(format!("\n# {title}\n\n{sql}\n"));
        session.run(sql, |outcome, _| printer.print(outcome, sql == ZORDER.1))
    };
    LOAD.into_iter().try_for_each(|load| step(session, load))?;
    let before = lookup(session)?;
    step(session, ZORDER)?;
    let after = lookup(session)?;
    display.clear();
    say(format!("\nLooking up one customer read {before} before the Z-order, and reads {after} now."));
    say(format!("Try: dredge sql --warehouse {dir} 'SELECT status, count(*) FROM silver GROUP BY status'"));
    Ok(())
}
