//! One store, and processes that take turns at it. A seeded generator decides at every call who goes
//! next and what goes wrong.

use bytes::Bytes;
use dredge_common::control::Control;
use dredge_common::storage::{Entry, Memory, Put, Storage, Upload};
use dredge_common::{Error, Kind, Result};
use rand::Rng;
use rand::rngs::StdRng;
use rand::seq::IteratorRandom;
use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::{Arc, Condvar, Mutex};

/// A rule for failure, taken out by making the store hide from dredge what the rule needs.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Without {
    Nothing,
    /// Every run believes that it owns the journal.
    OneOwner,
    /// A commit does not say which job made it.
    LookingBeforeCommitting,
    /// Every file seems to be there.
    CheckingReusedFiles,
    /// A commit whose reply was lost seems to have failed.
    KeepingFilesInDoubt,
    /// A commit overwrites another.
    PutIfAbsent,
}

#[derive(Clone, Copy, PartialEq)]
enum Fate {
    Fine,
    /// Nothing happens, and the call fails.
    Fails,
    /// It happens, and the call fails.
    ReplyLost,
    /// A put-if-absent answers "taken", with or without having been stored.
    Misleads(bool),
    /// The call fails, and a put-if-absent is stored some steps later.
    LandsLater,
}

pub struct Schedule {
    pub random: StdRng,
    pub switch_chance: f64,
    pub fault_chance: f64,
    pub alive: BTreeSet<usize>,
    pub crashed: BTreeSet<usize>,
    pub running: Option<usize>,
    pub in_flight: Vec<(String, Bytes)>,
}

pub struct World {
    pub files: Memory,
    pub without: Without,
    pub schedule: Mutex<Schedule>,
    pub turn: Condvar,
}

impl World {
    pub fn wait_for_turn(&self, process: usize) {
        drop(
            self.turn.wait_while(self.schedule.lock().unwrap(), |schedule| schedule.running != Some(process)).unwrap(),
        );
    }

    pub fn hand_over(&self, schedule: &mut Schedule) {
        schedule.running = schedule.alive.iter().copied().choose(&mut schedule.random);
        self.turn.notify_all();
    }

    pub fn land(&self, schedule: &mut Schedule) {
        schedule.in_flight.drain(..).for_each(|(key, bytes)| _ = self.files.put_if_absent(&key, bytes));
    }
}

/// The store, as one process sees it.
#[derive(Clone)]
pub struct View {
    pub world: Arc<World>,
    pub process: usize,
    pub control: Arc<Control>,
}

fn failure() -> Error {
    Error::new(Kind::Storage, "simulated failure")
}

impl View {
    /// `is_slow` is for writing a data file or a commit, which is when others mostly get a turn.
    fn step(&self, is_slow: bool) -> Fate {
        let mut schedule = self.world.schedule.lock().unwrap();
        if schedule.crashed.contains(&self.process) {
            return Fate::Fails;
        }
        let (switch_chance, fault_chance) = (schedule.switch_chance, schedule.fault_chance);
        if schedule.random.random_bool(if is_slow { 0.6 } else { switch_chance }) {
            self.world.hand_over(&mut schedule);
            schedule = self.world.turn.wait_while(schedule, |schedule| schedule.running != Some(self.process)).unwrap();
        }
        if schedule.random.random_bool(0.1) {
            self.world.land(&mut schedule);
        }
        if !schedule.random.random_bool(fault_chance) {
            return Fate::Fine;
        }
        let faults = [Fate::Fails, Fate::ReplyLost, Fate::Misleads(true), Fate::Misleads(false), Fate::LandsLater];
        let fate = faults[schedule.random.random_range(0..faults.len())];
        match schedule.random.random_range(0..8) {
            0..=2 => _ = schedule.crashed.insert(self.process),
            3 => _ = self.control.interrupt(15),
            _ => {}
        }
        fate
    }

    fn call<T>(&self, act: impl FnOnce(&Memory) -> Result<T>) -> Result<T> {
        match self.step(false) {
            Fate::Fails | Fate::LandsLater => Err(failure()),
            Fate::ReplyLost => act(&self.world.files).and(Err(failure())),
            _ => act(&self.world.files),
        }
    }
}

struct Pending(View, String, Vec<u8>);

impl std::io::Write for Pending {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.2.write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

impl Upload for Pending {
    fn finish(self: Box<Self>) -> Result<()> {
        let is_bad = |mut schedule: std::sync::MutexGuard<Schedule>| {
            let chance = 2.0 * schedule.fault_chance;
            schedule.random.random_bool(chance)
        };
        match self.0.step(true) {
            // This fails the job for good, and so makes it abort.
            _ if is_bad(self.0.world.schedule.lock().unwrap()) => Err(Error::new(Kind::Data, "simulated bad row")),
            Fate::Fine | Fate::Misleads(_) => self.0.world.files.put(&self.1, self.2.into()),
            _ => Err(failure()),
        }
    }
}

/// Data files never change and are read from many threads, so reading them is no step.
impl Storage for View {
    fn read(&self, key: &str) -> Result<Bytes> {
        self.call(|files| files.read(key))
    }

    fn read_each(&self, keys: &[String]) -> Result<Vec<Bytes>> {
        self.call(|files| files.read_each(keys))
    }

    fn read_ranges(&self, key: &str, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        self.world.files.read_ranges(key, ranges)
    }

    fn stat(&self, key: &str) -> Result<Option<Entry>> {
        let pretended = (self.world.without == Without::CheckingReusedFiles).then(|| Entry {
            name: String::new(),
            size: 0,
            modified: 0,
        });
        Ok(self.world.files.stat(key)?.or(pretended))
    }

    fn list(&self, folder: &str, after: &str) -> Result<Vec<Entry>> {
        let hides_owners = self.world.without == Without::OneOwner && folder.contains("_dredge") && !after.is_empty();
        self.call(|files| if hides_owners { Ok(Vec::new()) } else { files.list(folder, after) })
    }

    fn put(&self, key: &str, bytes: Bytes) -> Result<()> {
        self.call(|files| files.put(key, bytes))
    }

    fn put_if_absent(&self, key: &str, mut bytes: Bytes) -> Result<Put> {
        let (files, without, is_commit) = (&self.world.files, self.world.without, key.contains("_delta_log"));
        if is_commit && without == Without::LookingBeforeCommitting {
            bytes = String::from_utf8_lossy(&bytes)
                .replace("\"jobId\"", "\"x\"")
                .replace("\"appId\":\"", "\"appId\":\"x")
                .into();
        }
        let overwrites = without == if is_commit { Without::PutIfAbsent } else { Without::OneOwner };
        let put = || {
            if overwrites {
                files.put(key, bytes.clone()).map(|()| Put::Created)
            } else {
                files.put_if_absent(key, bytes.clone())
            }
        };
        match self.step(is_commit) {
            Fate::Fine => put(),
            Fate::Fails => Err(failure()),
            Fate::ReplyLost if without == Without::KeepingFilesInDoubt => put().and(Err(failure())),
            Fate::ReplyLost => put().map(|_| Put::Unknown(failure())),
            Fate::Misleads(is_stored) => is_stored.then(put).transpose().map(|_| Put::Taken),
            Fate::LandsLater => {
                self.world.schedule.lock().unwrap().in_flight.push((key.into(), bytes.clone()));
                Ok(Put::Unknown(failure()))
            }
        }
    }

    fn upload(&self, key: &str) -> Result<Box<dyn Upload>> {
        Ok(Box::new(Pending(self.clone(), key.into(), Vec::new())))
    }

    /// A crash can come between any two files.
    fn delete(&self, keys: &[String]) -> Result<()> {
        keys.chunks(1).try_for_each(|key| self.call(|files| files.delete(key)))
    }
}
