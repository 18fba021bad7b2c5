//! Writes, RESTORE, VACUUM and log clean-up, interleaved at random while months pass. Whatever was the
//! table at some time within the retention must still read as it did, and the rest must really go.

use crate::sandbox::Sandbox;
use dredge_common::Kind;
use dredge_coordinator::job::{CLOCK_SKEW, now};
use dredge_coordinator::lifecycle::clean_log;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use std::collections::{BTreeMap, HashMap, HashSet};

const HOUR: i64 = 3_600_000;
const FILE_RETENTION: i64 = 7 * 24 * HOUR;
const LOG_RETENTION: i64 = 10 * 24 * HOUR;
const PARTITIONS: [&str; 8] = ["a b", "50%", "%20", "#1", "x+y", "k=v", "é漢🌊", "_hid/..?"];
const HARD_NAME: &str = "a b%25%#+=é漢";
const STEPS: usize = 40;

type Rows = BTreeMap<i64, (i64, &'static str)>;

struct Life {
    sandbox: Sandbox,
    /// For each version, when it was committed and what it held.
    versions: Vec<(i64, Rows)>,
    has_feed: bool,
    /// When each file was first seen.
    dated: HashMap<String, i64>,
    /// What the run has met.
    seen: HashSet<&'static str>,
}

impl Life {
    /// Runs a statement after which the table holds `rows`, and dates its files by the fake clock.
    fn step(&mut self, sql: &str, rows: Rows) {
        let result = self.sandbox.job(sql);
        self.versions.resize(result.version.map_or(self.versions.len(), |version| version as usize + 1), (now(), rows));
        for name in self.sandbox.names("t +%") {
            self.sandbox.set_time(&format!("t +%/{name}"), *self.dated.entry(name).or_insert(now()));
        }
        if result.operation == "VACUUM" && result.files_removed > 0 {
            self.seen.insert(if sql.contains("LITE") { "a LITE vacuum" } else { "a FULL vacuum" });
        }
    }

    /// Converts files with hard names, which dredge's own never have.
    fn begin(&mut self, has_vectors: bool) {
        let mut rows = Rows::new();
        for (k, folder, part) in [(-5, "_p=%2520", "%20"), (-10, "_p=a b", "a b")] {
            self.sandbox.job(&format!("CREATE OR REPLACE TABLE plain AS SELECT {k}L AS k, 0L AS v"));
            let file = self.sandbox.root("plain").join(&self.sandbox.snapshot("plain").files[0].path);
            self.sandbox.root(&format!("t +%/{folder}/{HARD_NAME}.parquet")).put(file.read().unwrap()).unwrap();
            rows.insert(k, (0, part));
        }
        self.step("CONVERT TO DELTA `t +%` PARTITIONED BY (_p STRING)", rows.clone());
        let alter = format!(
            "ALTER TABLE `t +%` SET TBLPROPERTIES ('delta.checkpointInterval' = 3, 'delta.logRetentionDuration' = '10 days',
             'delta.enableDeletionVectors' = {has_vectors}, 'delta.enableChangeDataFeed' = {})",
            self.has_feed
        );
        self.step(&alter, rows);
    }

    /// The version that was current when a retention began.
    fn oldest_within(&self, retention: i64) -> usize {
        self.versions.iter().rposition(|(time, _)| *time <= now() - retention).unwrap_or(0)
    }

    fn check_retained(&mut self) {
        let (oldest, latest) = (self.oldest_within(FILE_RETENTION), self.versions.len() - 1);
        let read = |version| format!("SELECT {version} AS at, k, v, _p FROM `t +%` VERSION AS OF {version}");
        let mut expected = Vec::new();
        for (version, (_, rows)) in self.versions.iter().enumerate().skip(oldest) {
            expected.extend(rows.iter().map(|(k, (v, p))| format!("{version} {k} {v} {p}")));
        }
        expected.sort();
        assert_eq!(self.sandbox.rows(&(oldest..=latest).map(read).collect::<Vec<_>>().join(";")), expected);
        if self.has_feed && oldest < latest {
            let signed = "if(_change_type IN ('insert', 'update_postimage'), 1, -1) * (k + v)";
            let query = format!("SELECT coalesce(sum({signed}), 0) FROM table_changes('`t +%`', {})", oldest + 1);
            let total = |version: usize| self.versions[version].1.iter().map(|(k, (v, _))| k + v).sum::<i64>();
            let change = total(latest) - total(oldest);
            assert_eq!(self.sandbox.rows(&query), [change.to_string()]);
        }
        let root = self.sandbox.root("t +%");
        dredge_coordinator::log::Snapshot::required(&root, Some(self.oldest_within(LOG_RETENTION) as u64)).unwrap();
        if !self.sandbox.names("t +%").contains(&format!("_delta_log/{:020}.json", 0)) {
            self.seen.insert("a cleaned log");
        }
    }

    /// After a FULL vacuum, every data file is young, or belongs to a retained version.
    fn check_nothing_is_left(&self) {
        let root = self.sandbox.root("t +%");
        let load = |version: usize| dredge_coordinator::log::Snapshot::required(&root, Some(version as u64)).unwrap();
        let files = (self.oldest_within(FILE_RETENTION)..self.versions.len()).flat_map(|at| load(at).files.clone());
        let needed: HashSet<String> = files.map(|add| dredge_common::storage::decode_path(&add.path)).collect();
        for name in self.sandbox.names("t +%").iter().filter(|name| name.starts_with("_p=")) {
            assert!(needed.contains(name) || self.dated[name] > now() - FILE_RETENTION, "{name} is left");
        }
    }

    fn restore(&mut self, version: usize) {
        let (sql, before) = (format!("RESTORE `t +%` TO VERSION AS OF {version}"), self.sandbox.names("t +%"));
        self.sandbox.session.options.dry_run = true;
        let planned = self.sandbox.run(&sql);
        self.sandbox.session.options.dry_run = false;
        if planned.is_ok() {
            self.seen.insert("a RESTORE");
            self.step(&sql, self.versions[version].1.clone());
            return self.check_retained();
        }
        let error = self.sandbox.run(&sql).map(drop).unwrap_err();
        assert!(version < self.oldest_within(FILE_RETENTION), "{error}");
        assert!(
            error.kind == Kind::Request && ["vacuumed", "cleaned up"].iter().any(|why| error.message.contains(why))
        );
        assert_eq!(self.sandbox.names("t +%"), before);
        self.seen.insert("a refused RESTORE");
    }

    fn act(&mut self, random: &mut StdRng, step: usize) {
        let mut rows = self.versions.last().unwrap().1.clone();
        let class = random.random_range(0..5);
        match random.random_range(0..12) {
            0..=2 => {
                let (first, part) = (10 * step as i64, *PARTITIONS.choose(random).unwrap());
                rows.extend((first..first + 8).map(|k| (k, (0, part))));
                self.step(
                    &format!("INSERT INTO `t +%` SELECT id, 0, '{part}' FROM range({first}, {})", first + 8),
                    rows,
                );
            }
            3 => {
                rows.retain(|k, _| k % 5 != class);
                self.step(&format!("DELETE FROM `t +%` WHERE k % 5 = {class}"), rows);
            }
            4 => {
                rows.iter_mut().filter(|(k, _)| *k % 5 == class).for_each(|(_, row)| row.0 += 1);
                self.step(&format!("UPDATE `t +%` SET v = v + 1 WHERE k % 5 = {class}"), rows);
            }
            5 => {
                let stray = format!("t +%/_p=x+y/{HARD_NAME} {step}.parquet");
                self.sandbox.root(&stray).put("another writer never committed this".into()).unwrap();
                self.step("OPTIMIZE `t +%`", rows);
            }
            // Version 0 does not have the properties yet.
            6 | 7 if self.versions.len() > 2 => self.restore(random.random_range(1..self.versions.len() - 1)),
            8 => {
                clean_log(&self.sandbox.snapshot("t +%"), now()).unwrap();
                self.check_retained();
            }
            9 if self.sandbox.run("VACUUM `t +%` LITE DRY RUN").is_ok() => {
                self.step("VACUUM `t +%` LITE", rows);
                self.check_retained();
            }
            _ => {
                self.step("VACUUM `t +%`", rows);
                self.check_retained();
                self.check_nothing_is_left();
            }
        }
    }
}

#[test]
fn every_retained_version_stays_readable() {
    let mut seen = HashSet::new();
    for seed in 0..std::env::var("DREDGE_RETENTION_SEEDS").map_or(4, |count| count.parse().unwrap()) {
        println!("seed {seed}");
        let mut random = StdRng::seed_from_u64(seed);
        // In the past, so that a file counts as new until it has been dated.
        CLOCK_SKEW.set(-1000 * 24 * HOUR);
        let (has_vectors, has_feed) = (seed & 1 == 1, seed & 2 == 2);
        let (versions, dated) = Default::default();
        let mut life = Life { sandbox: Sandbox::on_disk(), versions, has_feed, dated, seen };
        life.begin(has_vectors);
        for step in 0..STEPS {
            // The odd minutes keep every step well away from the edge of a retention.
            CLOCK_SKEW.set(CLOCK_SKEW.get() + random.random_range(1..5) * 24 * HOUR + HOUR / 2);
            life.act(&mut random, step);
        }
        seen = life.seen;
    }
    CLOCK_SKEW.set(0);
    assert_eq!(seen.len(), 5, "the seeds met only {seen:?}");
}
