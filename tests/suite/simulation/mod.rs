//! The real job, journal and commit code, under crashes, stale owners and rival writers.
//!
//! For each seed, several runs of one job id and some rivals race in a faulty [`World`], twice, with
//! perhaps a VACUUM in between. A last run meets no faults. Then the log must read as if the commits
//! had run one after another, each once, with none of their files gone.

mod world;

use crate::sandbox::{Sandbox, resources};
use dredge_common::storage::{Memory, Storage, Stores};
use dredge_common::{Kind, Result};
use dredge_coordinator::Options;
use dredge_coordinator::job::JobResult;
use dredge_coordinator::log::Log;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, LazyLock, Mutex};
use world::{Schedule, View, Without, World};

const BASE: &str = "memory://simulated";
const SOURCE_KEYS: [i64; 4] = [0, 3, 5, 50];

/// The rows `(k, v)`.
type Table = Vec<(i64, i64)>;
/// SQL, and what it does to the table when every `v` of the source is the given number.
type Statement = (&'static str, fn(&mut Table, i64));

const MERGE: Statement = (
    "MERGE INTO t USING s ON t.k = s.k WHEN MATCHED THEN UPDATE SET v = t.v + s.v WHEN NOT MATCHED THEN INSERT *",
    |table, v| {
        for key in SOURCE_KEYS {
            if table.iter_mut().filter(|row| row.0 == key).map(|row| row.1 += v).count() == 0 {
                table.push((key, v));
            }
        }
    },
);
const OPTIMIZE: Statement = ("SET dredge.targetFileSize = 1500; OPTIMIZE t", |_, _| {});
const JOBS: [&[Statement]; 4] = [
    &[MERGE],
    &[("SET dredge.taskSize = 600; INSERT INTO t SELECT * FROM s", |table, v| {
        table.extend(SOURCE_KEYS.map(|key| (key, v)))
    })],
    &[OPTIMIZE],
    &[
        ("DELETE FROM t WHERE k = 99", |table, _| table.retain(|row| row.0 != 99)),
        ("INSERT INTO t VALUES (99, 0)", |table, _| table.push((99, 0))),
    ],
];
const RIVALS: [Statement; 6] = [
    ("INSERT INTO t VALUES (50, 7)", |table, _| table.push((50, 7))),
    ("INSERT INTO t VALUES (70, 7)", |table, _| table.push((70, 7))),
    ("UPDATE t SET v = v * 3 + 100 WHERE k = 3", |table, _| {
        table.iter_mut().filter(|row| row.0 == 3).for_each(|row| row.1 = row.1 * 3 + 100)
    }),
    ("DELETE FROM t WHERE k = 5", |table, _| table.retain(|row| row.0 != 5)),
    OPTIMIZE,
    ("UPDATE s SET v = 10", |_, _| {}),
];

fn sandbox(store: Arc<dyn Storage>, job_id: Option<&str>) -> Sandbox {
    let stores = Stores::default();
    stores.mount(BASE, store);
    Sandbox::new(
        Options { warehouse: BASE.into(), job_id: job_id.map(String::from), is_simulated: true, ..Options::default() },
        resources(stores, 1 << 30),
    )
}

static START: LazyLock<Memory> = LazyLock::new(|| {
    let files = Memory::default();
    let mut sandbox = sandbox(Arc::new(files.clone()), None);
    sandbox.job(
        "CREATE TABLE t (k INT, v INT) TBLPROPERTIES ('delta.checkpointInterval' = '3'); CREATE TABLE s (k INT, v INT)",
    );
    (0..4).for_each(|file| _ = sandbox.job(&format!("INSERT INTO t VALUES ({}, 0), ({}, 0)", 2 * file, 2 * file + 1)));
    SOURCE_KEYS.iter().for_each(|key| _ = sandbox.job(&format!("INSERT INTO s VALUES ({key}, 1)")));
    files
});

/// What one process runs. Each commit carries its statement's label.
struct Process {
    job_id: Option<&'static str>,
    statements: Vec<(String, Statement)>,
}

impl Process {
    fn run(&self, world: &Arc<World>, process: usize) -> Result<JobResult> {
        world.wait_for_turn(process);
        let mut sandbox = sandbox(Arc::new(Memory::default()), self.job_id);
        let resources = sandbox.session.resources.clone();
        resources
            .stores
            .mount(BASE, Arc::new(View { world: world.clone(), process, control: resources.control.clone() }));
        let script = self
            .statements
            .iter()
            .map(|(label, (sql, _))| format!("SET spark.databricks.delta.commitInfo.userMetadata = '{label}'; {sql};"));
        let outcome =
            std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| sandbox.run(&script.collect::<String>())));
        let mut schedule = world.schedule.lock().unwrap();
        schedule.alive.remove(&process);
        world.hand_over(&mut schedule);
        drop(schedule);
        outcome.unwrap().map(|(_, result)| result)
    }
}

fn race(world: &Arc<World>, processes: &[&Process], fault_chance: f64) -> Vec<Result<JobResult>> {
    let mut schedule = world.schedule.lock().unwrap();
    (schedule.alive, schedule.crashed, schedule.fault_chance) =
        ((0..processes.len()).collect(), BTreeSet::new(), fault_chance);
    world.hand_over(&mut schedule);
    drop(schedule);
    let results = std::thread::scope(|scope| {
        let threads: Vec<_> = processes
            .iter()
            .enumerate()
            .map(|(number, process)| scope.spawn(move || process.run(world, number)))
            .collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    world.land(&mut world.schedule.lock().unwrap());
    results
}

/// The labels of the table's commits in order, and every data file that any of them added.
fn history(reader: &Sandbox) -> (Vec<String>, BTreeSet<String>) {
    let log = Log::new(&reader.root("t"));
    let commits: Vec<_> = log.commits(log.versions_after(None).unwrap()).map(Result::unwrap).collect();
    let labels = commits.iter().filter_map(|commit| commit.info()["userMetadata"].as_str().map(String::from));
    (labels.collect(), commits.iter().flat_map(|commit| commit.adds()).map(|add| add.path.clone()).collect())
}

/// Another engine's VACUUM, which knows no journal.
fn vacuum(reader: &Sandbox, random: &mut StdRng) {
    let (root, (_, committed)) = (reader.root("t"), history(reader));
    let names = root.list("").unwrap().into_iter().map(|entry| entry.name);
    let unknown = names.filter(|name| {
        (name.starts_with("part-") && !committed.contains(name)) || (name.ends_with(".arrows") && random.random())
    });
    root.delete(&unknown.collect::<Vec<_>>()).unwrap();
}

/// The number of tasks that were reused, or the promise that was broken.
fn simulate(seed: u64, without: Without) -> Result<u64, String> {
    let mut random = StdRng::seed_from_u64(seed);
    let files = Memory::default();
    START
        .list("", "")
        .unwrap()
        .iter()
        .for_each(|entry| files.put(&entry.name, START.read(&entry.name).unwrap()).unwrap());
    let schedule = Schedule {
        random: StdRng::seed_from_u64(random.random()),
        switch_chance: [0.0, 0.02, 0.1, 0.5][random.random_range(0..4)],
        fault_chance: 0.0,
        alive: BTreeSet::new(),
        crashed: BTreeSet::new(),
        running: None,
        in_flight: Vec::new(),
    };
    let world =
        Arc::new(World { files: files.clone(), without, schedule: Mutex::new(schedule), turn: Default::default() });
    let mut reader = sandbox(Arc::new(files), None);
    let statements = JOBS[seed as usize % JOBS.len()]
        .iter()
        .enumerate()
        .map(|(number, statement)| (format!("job {number}"), *statement));
    let job = Process { job_id: Some("job"), statements: statements.collect() };
    let mut known: BTreeMap<String, Statement> = job.statements.iter().cloned().collect();
    // Whether each statement must be in the log; one whose outcome is unknown is left out.
    let mut expected: BTreeMap<String, bool> = known.keys().map(|label| (label.clone(), true)).collect();
    let mut results = Vec::new();
    for round in 0..2 {
        let rival = |number| Process {
            job_id: None,
            statements: vec![(format!("rival {round}.{number}"), RIVALS[random.random_range(0..RIVALS.len())])],
        };
        let rivals: Vec<Process> = (0..2 - round).map(rival).collect();
        let processes: Vec<&Process> = rivals.iter().chain([&job, &job]).collect();
        let mut outcomes = race(&world, &processes, [0.03, 0.1][random.random_range(0..2)]);
        results.extend(outcomes.drain(rivals.len()..).flatten());
        for ((label, statement), outcome) in rivals.iter().map(|rival| &rival.statements[0]).zip(outcomes) {
            known.insert(label.clone(), *statement);
            if !outcome.as_ref().is_err_and(|error| error.kind == Kind::CommitUnknown) {
                expected.insert(
                    label.clone(),
                    outcome.is_ok_and(|result| result.version.is_some() && result.table.ends_with("/t")),
                );
            }
        }
        if random.random_bool(0.3) {
            vacuum(&reader, &mut random);
        }
    }
    let last = race(&world, &[&job], 0.0).remove(0).map_err(|error| format!("resumable: {error}"))?;

    let (labels, committed) = history(&reader);
    for (label, is_expected) in &expected {
        let count = labels.iter().filter(|logged| *logged == label).count();
        if count != usize::from(*is_expected) {
            return Err(format!("once: '{label}' is in the log {count} times"));
        }
    }
    if let Some(path) = committed.iter().find(|path| reader.root("t").join(path).stat().unwrap().is_none()) {
        return Err(format!("careful: {path} is committed but gone"));
    } else if let Some(other) = results.iter().find(|result| result.version != last.version) {
        return Err(format!("once: one run reported {other:?}, and another {last:?}"));
    } else if let Some(entry) = reader.root("t").join("_dredge").list("").unwrap().first() {
        return Err(format!("the journal is left behind: {}", entry.name));
    }
    let serial = |source_value| {
        let mut table: Table = (0..8).map(|key| (key, 0)).collect();
        labels.iter().for_each(|label| known[label].1(&mut table, source_value));
        let mut rows: Vec<String> = table.iter().map(|(k, v)| format!("{k} {v}")).collect();
        rows.sort();
        rows
    };
    let rows = reader.rows("SELECT * FROM t");
    if rows == serial(1) || rows == serial(10) {
        Ok(last.tasks_reused)
    } else {
        Err(format!("isolated: {labels:?} gave {rows:?}"))
    }
}

#[test]
fn the_promises_hold_for_a_thousand_seeds() {
    let seeds = std::env::var("DREDGE_SIMULATION_SEEDS").map_or(1000, |count| count.parse().unwrap());
    let reused = (0..seeds)
        .map(|seed| simulate(seed, Without::Nothing).unwrap_or_else(|broken| panic!("seed {seed}: {broken}")));
    let resumed = reused.filter(|tasks| *tasks > 0).count() as u64;
    assert!(resumed > seeds / 10, "only {resumed} seeds reused a task");
}

#[test]
fn taking_out_any_rule_breaks_a_promise() {
    let rules = [
        (Without::OneOwner, "careful"),
        (Without::LookingBeforeCommitting, "once"),
        (Without::CheckingReusedFiles, "careful"),
        (Without::KeepingFilesInDoubt, "once"),
        (Without::PutIfAbsent, "once"),
    ];
    for (without, promise) in rules {
        let is_broken = |seed| simulate(seed, without).is_err_and(|broken| broken.starts_with(promise));
        let seed =
            (0..5000).find(|seed| is_broken(*seed)).unwrap_or_else(|| panic!("'{promise}' holds without {without:?}"));
        println!("without {without:?}, seed {seed} breaks '{promise}'");
    }
}
