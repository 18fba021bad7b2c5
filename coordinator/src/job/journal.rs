//! The journal of a job whose id the caller chose: `_dredge/jobs/<id>/<statement>/` in its table.
//!
//! It is a sequence of numbered records, each created by put-if-absent, so whoever writes the next
//! number shuts out everyone who had counted on it. A run starts by claiming the number after the
//! highest. An older owner finds out at its next record, and from then on does nothing.
//!
//! Records below an `Aborted` are deleted, so a stale owner can find its next number free. The
//! highest record, however, stays until the job has committed. A record that grants a right (to own,
//! to commit, to delete) therefore counts only if it is the highest once written. After the commit
//! the whole journal goes, and the commit itself is what stops stale owners: they look at the log
//! before they commit or delete.

use super::identity::{Identity, random_name};
use dredge_common::storage::{Entry, Location};
use dredge_common::{Error, Kind, Result, fail};
use dredge_proto::{Event, JOURNAL_FORMAT, Outcome, Plan, Record};
use std::collections::BTreeMap;

pub struct Journal {
    root: Location,
    /// Relative to the table.
    path: String,
    owner: String,
    identity: Identity,
    next: u64,
    /// The last record that failed may have been stored all the same.
    pub is_in_doubt: bool,
}

/// A plan that an earlier run left unfinished.
pub struct Unfinished {
    pub plan: Plan,
    pub outcomes: BTreeMap<usize, Outcome>,
    /// An earlier run had started to commit it, and may yet wake up and finish.
    pub may_be_committing: bool,
}

fn record_name(number: u64) -> String {
    format!("{number:010}.json")
}

fn number_of(entry: &Entry) -> Option<u64> {
    entry.name.strip_suffix(".json")?.parse().ok()
}

fn unfinished(records: Vec<Record>) -> Option<Unfinished> {
    let mut state: Option<Unfinished> = None;
    for record in records {
        match (record.event, &mut state) {
            (Event::Planned(plan), _) => {
                state = Some(Unfinished { plan: *plan, outcomes: BTreeMap::new(), may_be_committing: false })
            }
            (Event::Aborted, _) => state = None,
            (Event::Finished { plan, outcomes }, Some(state)) if plan == state.plan.output.stem => {
                outcomes.into_iter().for_each(|(task, outcome)| _ = state.outcomes.entry(task).or_insert(outcome));
            }
            (Event::Committing { plan }, Some(state)) if plan == state.plan.output.stem => {
                state.may_be_committing = true
            }
            _ => {}
        }
    }
    state
}

impl Journal {
    pub fn new(root: &Location, identity: &Identity) -> Self {
        let path = format!("_dredge/jobs/{}/{}", identity.id, identity.statement);
        Self { root: root.clone(), path, owner: random_name(), identity: identity.clone(), next: 0, is_in_doubt: false }
    }

    pub fn folder(&self) -> Location {
        self.root.join(&self.path)
    }

    fn numbers(&self) -> Result<Vec<u64>> {
        Ok(self.folder().list("")?.iter().filter_map(number_of).collect())
    }

    /// The records since the last `Aborted`, among those with these numbers.
    fn read(&self, numbers: &[u64]) -> Result<Vec<Record>> {
        let unbroken = numbers.chunk_by(|a, b| a + 1 == *b).next_back().unwrap_or_default();
        let names: Vec<String> = unbroken.iter().map(|number| record_name(*number)).collect();
        let parse = |(name, json): (&String, bytes::Bytes)| {
            let file = self.folder().join(name);
            match serde_json::from_slice::<Record>(&json) {
                Ok(record) if record.format <= JOURNAL_FORMAT => Ok(record),
                _ if serde_json::from_slice::<serde_json::Value>(&json)
                    .is_ok_and(|record| record["format"].as_u64() > Some(JOURNAL_FORMAT.into())) =>
                {
                    fail!(
                        Unsupported,
                        "the journal {file} was written by a newer dredge; resume the job with that release"
                    )
                }
                _ => fail!(
                    Storage,
                    "the journal {file} is corrupt; once no run of the job is alive, delete its folder to start afresh"
                ),
            }
        };
        let mut records: Vec<Record> =
            names.iter().zip(self.folder().read_each(&names)?).map(parse).collect::<Result<_>>()?;
        records.drain(..records.iter().rposition(|record| matches!(record.event, Event::Aborted)).unwrap_or(0));
        Ok(records)
    }

    /// Becomes the job's one owner.
    pub fn claim(&mut self) -> Result<Option<Unfinished>> {
        const ATTEMPTS: usize = 50;
        for _ in 0..ATTEMPTS {
            let numbers = self.numbers()?;
            let records = match self.read(&numbers) {
                Err(error) if error.kind == Kind::Missing => continue,
                records => records?,
            };
            for record in &records {
                if let Event::Claimed { request } = &record.event {
                    self.identity.check_request(request)?;
                }
            }
            self.next = numbers.last().map_or(0, |last| last + 1);
            if self.try_append(Event::Claimed { request: self.identity.request.clone() })? {
                self.check_owner()?;
                return Ok(unfinished(records));
            }
        }
        Err(self.deposed())
    }

    fn deposed(&self) -> Error {
        Error::new(Kind::Conflict, format!("another run of the job '{}' has taken it over", self.identity.id))
    }

    fn try_append(&mut self, event: Event) -> Result<bool> {
        let json = serde_json::to_vec(&Record { format: JOURNAL_FORMAT, owner: self.owner.clone(), event })?;
        let created = self.folder().join(&record_name(self.next)).create(json.into());
        self.is_in_doubt = created.as_ref().is_err_and(|error| error.kind == Kind::CommitUnknown);
        // Doubt about a record is no doubt about the table.
        let created =
            created.map_err(|error| if self.is_in_doubt { Error::new(Kind::Storage, error) } else { error })?;
        self.next += u64::from(created);
        Ok(created)
    }

    fn append(&mut self, event: Event) -> Result<()> {
        if self.try_append(event)? { Ok(()) } else { Err(self.deposed()) }
    }

    fn check_owner(&self) -> Result<()> {
        let later = self.folder().list(&record_name(self.next - 1))?;
        if later.iter().any(|entry| number_of(entry).is_some()) { Err(self.deposed()) } else { Ok(()) }
    }

    pub fn planned(&mut self, plan: &Plan) -> Result<()> {
        self.append(Event::Planned(plan.clone().into()))
    }

    pub fn finished(&mut self, plan: &Plan, outcomes: Vec<(usize, Outcome)>) -> Result<()> {
        self.append(Event::Finished { plan: plan.output.stem.clone(), outcomes })
    }

    pub fn committing(&mut self, plan: &Plan) -> Result<()> {
        self.append(Event::Committing { plan: plan.output.stem.clone() })?;
        self.check_owner()
    }

    /// Makes sure that nobody resumes the current plan, and returns the journal's files that are now
    /// of no use.
    pub fn abort(&mut self) -> Result<Vec<String>> {
        // Listed first, so that it cannot include what a later owner stores.
        let files = self.files()?;
        self.append(Event::Aborted)?;
        self.check_owner()?;
        Ok(files)
    }

    /// Relative to the table.
    pub fn files(&self) -> Result<Vec<String>> {
        Ok(self.folder().list("")?.iter().map(|entry| format!("{}/{}", self.path, entry.name)).collect())
    }
}
