//! Whatever happens upstream, and wherever a run dies, the next run leaves every table equal to its query.
//!
//! `PIPELINE_SEEDS=10..200` tries other seeds.

use super::{Ran, request};
use crate::sandbox::{Sandbox, resources};
use crate::watched::Watched;
use dredge_common::storage::{Memory, Storage, Stores};
use dredge_common::{Error, Kind, Result};
use dredge_coordinator::Options;
use dredge_proto::api::Backfill;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::SeqCst};

const LAKE: &str = "memory://lake";
const ROUNDS: usize = 10;

/// Name, query, and other keys. Each seed runs `silver` and a third of the rest.
const TABLES: &[(&str, &str, &str)] = &[
    ("silver", "SELECT id, day, who, tag, amount * 2 AS twice FROM events WHERE id % 11 <> 0", SILVER),
    ("daily", "SELECT day, sum(twice) AS total, count(*) AS n FROM silver GROUP BY day", "partition_by: [day]"),
    ("busy", "SELECT who, tag, max(day) AS day FROM silver GROUP BY who, tag HAVING count(*) > 1", "zorder_by: [who]"),
    ("total", "SELECT sum(twice) AS total FROM silver", ""),
    ("joined", "SELECT s.id, s.day, p.region FROM silver s JOIN people p ON s.who = p.who", "partition_by: [region]"),
    ("regional", "SELECT region, sum(amount) AS total FROM events e, people p WHERE e.who = p.who GROUP BY 1", ""),
    ("kept", "SELECT s.id, p.region FROM silver s LEFT JOIN people p USING (who)", "partition_by: [region]"),
    ("mirrored", "SELECT p.region, p.who, e.id FROM events e RIGHT JOIN people p ON e.who = p.who AND amount > 3", ""),
    ("latest", LATEST, "partition_by: [day]"),
    ("stacked", "SELECT who, tag FROM silver UNION ALL SELECT who, region FROM people", "partition_by: [tag]"),
    ("unique_tags", "SELECT DISTINCT day, tag FROM events", "cluster_by: [tag]"),
    ("strangers", "SELECT id, who FROM events WHERE who NOT IN (SELECT who FROM people WHERE who IS NOT NULL)", ""),
    ("pairs", "SELECT a.id, b.id AS other FROM silver a JOIN silver b ON a.who = b.who AND a.day = b.day", ""),
    ("absent", "SELECT who FROM people EXCEPT SELECT who FROM silver", ""),
    ("highest", "SELECT id, twice FROM silver ORDER BY id DESC, twice LIMIT 3", ""),
    ("exploded", "SELECT id, explode(array(who, amount)) AS part FROM events", ""),
    (
        "enriched",
        "SELECT d.day, d.n, p.region FROM (SELECT day, who, count(*) AS n FROM events GROUP BY 1, 2) d JOIN people p ON d.n = p.who",
        "",
    ),
    ("everything", "SELECT p.who, e.id FROM people p FULL JOIN events e ON p.who = e.who", ""),
    ("rejected", "SELECT day, count(*) AS n FROM silver_quarantine GROUP BY day", ""),
];
const SILVER: &str = "partition_by: [day], expect: [{name: positive, check: twice > 0, on_fail: quarantine}, \
                      {name: small, check: twice < 18, on_fail: drop}]";
const LATEST: &str = "SELECT who, id, day FROM (SELECT *, row_number() OVER (PARTITION BY who ORDER BY id DESC, day) AS n \
                      FROM silver) WHERE n = 1";

/// The store of a process that dies before one of its commits, journal records or deletions.
fn mortal(files: &Memory, steps: i64) -> Watched {
    let left = AtomicI64::new(steps);
    let before = move |_: &[String]| match left.fetch_sub(1, SeqCst) {
        1.. => Ok(()),
        _ => Err(Error::new(Kind::Storage, "crashed")),
    };
    Watched { files: files.clone(), before: Box::new(before) }
}

struct World {
    random: StdRng,
    files: Arc<Memory>,
    lake: Sandbox,
    tables: Vec<(&'static str, &'static str, &'static str)>,
    next_id: u32,
    /// What has happened, for the message of a failure.
    story: Vec<String>,
}

fn process(store: Arc<dyn Storage>, job_id: Option<String>) -> Sandbox {
    let stores = Stores::default();
    stores.mount(LAKE, store);
    let options = Options { warehouse: format!("{LAKE}/w"), job_id, is_simulated: true, ..Options::default() };
    Sandbox::new(options, resources(stores, 1 << 30))
}

impl World {
    fn new(seed: u64) -> Self {
        let files = Arc::new(Memory::default());
        let is_chosen = |index: usize| index == 0 || index as u64 % 3 == seed % 3;
        let tables =
            TABLES.iter().enumerate().filter(|(index, _)| is_chosen(*index)).map(|(_, table)| *table).collect();
        let (random, lake) = (StdRng::seed_from_u64(seed), process(files.clone(), None));
        let mut world = Self { random, files, lake, tables, next_id: 1, story: vec![format!("seed {seed}")] };
        let (vectors, feed) = (seed & 1 == 1, seed & 2 == 2);
        let properties =
            format!("TBLPROPERTIES (delta.enableDeletionVectors = {vectors}, delta.enableChangeDataFeed = {feed})");
        let partitions = if seed & 4 == 4 { "PARTITIONED BY (day)" } else { "" };
        world.sql(format!(
            "CREATE TABLE events (id INT, day DATE, who INT, tag STRING, amount INT) {partitions} {properties}"
        ));
        world.sql(format!("CREATE TABLE people (who INT, region STRING) {properties}"));
        world.sql("INSERT INTO people VALUES (0, 'north'), (1, 'south'), (2, NULL), (3, 'north')".into());
        (0..3).for_each(|_| world.append());
        world
    }

    fn sql(&mut self, sql: String) {
        self.lake.job(&sql);
        self.story.push(sql);
    }

    fn pipeline(&self) -> String {
        let table = |(name, sql, keys): &(&str, &str, &str)| format!("  {name}: {{sql: \"{sql}\", {keys}}}\n");
        format!("tables:\n{}", self.tables.iter().map(table).collect::<String>())
    }

    fn one_of(&mut self, values: &[&'static str]) -> &'static str {
        values.choose(&mut self.random).unwrap()
    }

    fn day(&mut self) -> &'static str {
        self.one_of(&["DATE '2030-01-01'", "DATE '2030-01-02'", "DATE '2030-01-03'", "DATE '2030-01-04'", "NULL"])
    }

    fn who(&mut self) -> &'static str {
        self.one_of(&["0", "1", "2", "3", "4", "5", "NULL"])
    }

    fn append(&mut self) {
        let mut rows = Vec::new();
        for _ in 0..self.random.random_range(1..8) {
            let (day, who, tag) = (self.day(), self.who(), self.one_of(&["'a'", r"'it\'s'", r"'b\\'", "NULL"]));
            let amount = self.one_of(&["-1", "0", "1", "2", "3", "5", "8", "9", "NULL"]);
            rows.push(format!("({}, {day}, {who}, {tag}, {amount})", self.next_id));
            self.next_id += 1;
        }
        // One row comes twice.
        self.sql(format!("INSERT INTO events VALUES {}, {}", rows.join(", "), rows[0]));
    }

    fn disturb(&mut self) {
        let (day, who, id) = (self.day(), self.who(), self.random.random_range(0..self.next_id));
        let region = self.one_of(&["'north'", "'south'", "'east'", "NULL"]);
        let own = self.tables.choose(&mut self.random).unwrap().0;
        match self.random.random_range(0..26) {
            0..=7 => self.append(),
            8 | 9 => self.sql(format!("UPDATE events SET amount = 4 - amount WHERE who <=> {who}")),
            10 | 11 => {
                self.sql(format!("UPDATE events SET day = {day}, who = {who} WHERE id BETWEEN {id} AND {id} + 1"))
            }
            12 | 13 => self.sql(format!("DELETE FROM events WHERE who <=> {who} AND id > {id}")),
            14 => self.sql(format!("DELETE FROM events WHERE day <=> {day}")),
            15 | 16 => self.sql("OPTIMIZE events; OPTIMIZE silver".into()),
            17 => self.sql(format!("INSERT INTO people VALUES ({who}, {region})")),
            18 | 19 => self.sql(format!("UPDATE people SET region = {region} WHERE who = {who}")),
            20 => self.sql(format!("DELETE FROM people WHERE who = {who}")),
            21 => self.sql(format!("INSERT INTO {own} SELECT * FROM {own} LIMIT 1")),
            22 => {
                self.lake.drop_old_files("events");
                self.story.push("vacuum events".into());
            }
            23 | 24 => {
                // An update is undone, before or after the pipeline has seen it.
                let version = self.lake.snapshot("events").version;
                self.sql(format!("UPDATE events SET amount = 1, day = {day} WHERE id <= {id}"));
                if self.random.random_bool(0.7) {
                    self.run(request(&self.pipeline()), None, i64::MAX).unwrap();
                }
                self.sql(format!("RESTORE TABLE events TO VERSION AS OF {version}"));
            }
            _ => {
                ["events", own].iter().for_each(|table| self.lake.clean_log(table));
                self.story.push(format!("clean the logs of events and {own}"));
            }
        }
    }

    fn run(&mut self, request: Backfill, job_id: Option<String>, steps: i64) -> Result<Ran> {
        self.story.push(format!("run for {steps} steps as {job_id:?}, where {:?}", request.predicate));
        let ran = process(Arc::new(mortal(&self.files, steps)), job_id).try_backfill(request);
        match &ran {
            Ok(ran) => self.story.push(format!("  {}", ran.ways())),
            Err(error) => assert!(error.message.contains("crashed"), "{error}\n{}", self.story.join("\n")),
        }
        ran
    }

    fn check(&mut self) {
        let silver = format!("SELECT * FROM ({}) WHERE", TABLES[0].1);
        let mut pairs = vec![
            ("silver".to_string(), format!("{silver} twice > 0 AND twice < 18")),
            (
                "(SELECT id, day, who, tag, twice FROM silver_quarantine)".into(),
                format!("{silver} (twice > 0) IS NOT TRUE"),
            ),
        ];
        pairs.extend(self.tables[1..].iter().map(|(name, sql, _)| (name.to_string(), sql.to_string())));
        for (table, query) in pairs {
            let (have, want) = (self.lake.rows(&format!("SELECT * FROM {table}")), self.lake.rows(&query));
            assert_eq!(have, want, "{table} after\n{}", self.story.join("\n"));
        }
    }
}

#[test]
fn every_table_equals_a_full_recompute_after_every_run() {
    let seeds = std::env::var("PIPELINE_SEEDS").unwrap_or("0..6".into());
    let (first, end) = seeds.split_once("..").unwrap();
    let (mut ways, mut crashes) = (BTreeSet::new(), 0);
    for seed in first.parse().unwrap()..end.parse().unwrap() {
        let mut world = World::new(seed);
        let plain = request(&world.pipeline());
        world.run(plain.clone(), None, i64::MAX).unwrap();
        for round in 0..ROUNDS {
            (0..world.random.random_range(1..3)).for_each(|_| world.disturb());
            let job_id = world.random.random_bool(0.3).then(|| format!("round-{round}"));
            if world.random.random_bool(0.15) {
                let predicate = Some(format!("day <=> {}", world.day()));
                world.run(Backfill { predicate, ..plain.clone() }, None, i64::MAX).unwrap();
                world.disturb();
            }
            if world.random.random_bool(0.4) {
                let steps = world.random.random_range(1..if job_id.is_some() { 25 } else { 10 });
                crashes += u32::from(world.run(plain.clone(), job_id.clone(), steps).is_err());
                // The resumed job finishes what it began, and leaves what has happened since to the next.
                if world.random.random_bool(0.5) {
                    world.disturb();
                    job_id.iter().for_each(|id| _ = world.run(plain.clone(), Some(id.clone()), i64::MAX).unwrap());
                    world.run(plain.clone(), None, i64::MAX).unwrap();
                    world.check();
                    continue;
                }
            }
            let ran = world.run(plain.clone(), job_id, i64::MAX).unwrap();
            ways.extend(ran.0.iter().map(|result| result.notes["refresh"].clone()));
            world.check();
        }
        assert!(!world.run(plain, None, i64::MAX).unwrap().has_committed(), "{}", world.story.join("\n"));
    }
    let expected = ["append", "full", "groups", "none", "partitions"];
    assert!(crashes > 0 && expected.iter().all(|way| ways.contains(*way)), "{crashes} crashes, and {ways:?}");
}
