//! Runs `tests/slt/*.slt`, each from top to bottom in an empty warehouse: a temporary folder, or a
//! prefix of `DREDGE_SLT_WAREHOUSE`. `DREDGE_SLT=a,b` runs only `a.slt` and `b.slt`.
//!
//! Beyond sqllogictest's format, `# exit N` before `statement error` gives the exit code, and text after
//! `error` must be in the message. A failed statement must leave every file as it was.

use crate::cluster::Cluster;
use crate::sandbox::Sandbox;

fn files(sandbox: &Sandbox) -> Vec<String> {
    let warehouse = sandbox.session.resources.stores.locate(&sandbox.session.options.warehouse).unwrap();
    warehouse.list("").unwrap().into_iter().map(|entry| entry.name).collect()
}

fn run_record(sandbox: &mut Sandbox, record: &str) -> Result<(), String> {
    let exit = record.lines().find_map(|line| line.strip_prefix("# exit ")).map(|code| code.parse::<u8>().unwrap());
    let lines: Vec<&str> = record.lines().filter(|line| !line.starts_with('#')).collect();
    let Some((head, body)) = lines.split_first() else { return Ok(()) };
    let (sql, expected) = body.split_at(body.iter().position(|line| *line == "----").unwrap_or(body.len()));
    let before = head.starts_with("statement error").then(|| files(sandbox));
    let outcome = sandbox.run(&sql.join("\n").replace("$WAREHOUSE", &sandbox.session.options.warehouse));
    match (head.strip_prefix("statement error"), outcome) {
        (Some(_), Ok(_)) => Err("it did not fail".into()),
        (Some(text), Err(error)) if Some(error.kind.exit_code()) != exit || !error.message.contains(text.trim()) => {
            Err(format!("{error:?}"))
        }
        (Some(_), Err(_)) if before != Some(files(sandbox)) => Err("it left files behind".into()),
        (Some(_), Err(_)) => Ok(()),
        (None, Err(error)) => Err(format!("{error:?}")),
        (None, Ok(_)) if *head == "statement ok" => Ok(()),
        (None, Ok((rows, _))) => {
            assert!(head.starts_with("query "), "unknown record: {head}");
            let mut rows: Vec<String> = rows.iter().map(|row| row.join(" ")).collect();
            if head.ends_with("rowsort") {
                rows.sort();
            }
            if rows == expected[1..] { Ok(()) } else { Err(format!("it gave\n{}", rows.join("\n"))) }
        }
    }
}

#[test]
fn every_file_passes() {
    run_files(None);
}

#[test]
fn every_file_passes_on_two_workers() {
    let cluster = Cluster::start(2, &[]);
    run_files(Some(&cluster.url));
}

fn run_files(coordinator: Option<&str>) {
    let paths: Vec<std::path::PathBuf> = match std::env::var("DREDGE_SLT") {
        Ok(names) => names.split(',').map(|name| format!("tests/slt/{name}.slt").into()).collect(),
        Err(_) => std::fs::read_dir("tests/slt").unwrap().map(|entry| entry.unwrap().path()).collect(),
    };
    assert!(!paths.is_empty());
    let mut failures = Vec::new();
    for path in paths {
        let remote =
            std::env::var("DREDGE_SLT_WAREHOUSE").map(|prefix| format!("{prefix}/{:x}", rand::random::<u64>()));
        let mut sandbox = remote.map_or_else(|_| Sandbox::on_disk(), |warehouse| Sandbox::at(&warehouse));
        sandbox.coordinator = coordinator.map(String::from);
        for record in std::fs::read_to_string(&path).unwrap().split("\n\n") {
            failures.extend(
                run_record(&mut sandbox, record)
                    .err()
                    .map(|failure| format!("{}:\n{record}\n=> {failure}", path.display())),
            );
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n\n"));
}
