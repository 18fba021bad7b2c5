//! The jobs of one leader: admitting them, running each on a thread, and recording how they end.

use super::execution::Inheritance;
use super::records::{LARGEST_RECORD, Records};
use super::scheduler::Scheduler;
use super::submission::Submission;
use crate::job::{identity, now};
use dredge_common::{Error, Kind, Result};
use dredge_proto::api::{JobRecord, SubmitRequest, event};
use dredge_worker::Resources;
use prost::Message;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use tonic::Status;

const UNFINISHED_JOBS: usize = 256;
const FINISHED_JOBS: usize = 1000;
/// A transaction in etcd holds at most 128 changes.
const FORGOTTEN_AT_ONCE: usize = 64;
const SIGTERM: u8 = 15;

/// What a coordinator's jobs run with.
pub struct Site {
    pub scheduler: Arc<Scheduler>,
    pub resources: Arc<Resources>,
    pub runtime: tokio::runtime::Handle,
    pub allowed_paths: Vec<String>,
    pub log: fn(String),
}

pub struct Queue {
    site: Arc<Site>,
    /// If the jobs outlive this leader.
    records: Option<Records>,
    /// Oldest first.
    jobs: Mutex<Vec<Arc<Submission>>>,
    /// Counts submissions, and lets in one at a time.
    admitted: tokio::sync::Mutex<u64>,
    threads: AtomicUsize,
    is_stopping: AtomicBool,
}

impl Queue {
    fn new(site: &Arc<Site>, records: Option<Records>, jobs: Vec<Arc<Submission>>) -> Arc<Self> {
        Arc::new(Self {
            site: site.clone(),
            records,
            jobs: Mutex::new(jobs),
            admitted: Default::default(),
            threads: Default::default(),
            is_stopping: Default::default(),
        })
    }

    pub fn in_memory(site: &Arc<Site>) -> Arc<Self> {
        Self::new(site, None, Vec::new())
    }

    /// A record that cannot be read is left as it is, for a release that can.
    pub fn restored(site: &Arc<Site>, records: Records, jobs: BTreeMap<String, Result<JobRecord>>) -> Arc<Self> {
        let readable = jobs.into_iter().filter_map(|(place, record)| {
            let record = record.inspect_err(|error| (site.log)(format!("skipping a job: {error}"))).ok()?;
            (!record.id.is_empty()).then(|| Arc::new(Submission::new(place, record, true)))
        });
        Self::new(site, Some(records), readable.collect())
    }

    /// Starts the jobs that an earlier leader left unfinished. `takeovers` are [`Records::take_over`]'s.
    pub fn resume(self: &Arc<Self>, takeovers: &[String]) {
        let inherited: Vec<_> = self.jobs().iter().filter(|job| job.is_inherited && !job.is_over()).cloned().collect();
        let mut elder = None;
        for job in &inherited {
            let takeovers = takeovers.iter().filter(|place| **place > job.place).count();
            self.start(job, Inheritance { elder: elder.replace(job.clone()), takeovers });
        }
    }

    pub fn jobs(&self) -> MutexGuard<'_, Vec<Arc<Submission>>> {
        self.jobs.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn find(&self, id: &str) -> Result<Arc<Submission>, Status> {
        let found = self.jobs().iter().rev().find(|job| job.is_named(id)).cloned();
        found.ok_or_else(|| Status::not_found(format!("this coordinator knows no job '{id}'")))
    }

    /// False once its jobs may be another leader's.
    pub fn is_led(&self) -> bool {
        self.records.as_ref().is_none_or(|records| records.lease.is_held())
    }

    /// Interrupts every job. Those that etcd keeps stay unfinished, for the next leader.
    pub fn stop(&self) {
        let jobs = self.jobs();
        self.is_stopping.store(true, SeqCst);
        jobs.iter().for_each(|job| _ = job.control.interrupt(SIGTERM));
    }

    /// Waits until no job is running.
    pub async fn idle(&self) {
        while self.threads.load(SeqCst) > 0 {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }

    /// The job that a request repeats, or else the old jobs that make room for it.
    fn judge(&self, request: &SubmitRequest, key: &str) -> Result<Result<Vec<String>, Arc<Submission>>, Status> {
        let jobs = self.jobs();
        let (ended, unfinished): (Vec<_>, Vec<_>) = jobs.iter().partition(|job| job.is_over());
        if let Some(same) = jobs.iter().find(|job| !key.is_empty() && job.idempotency_key == key) {
            return Ok(Err(same.clone()));
        } else if let Some(running) = unfinished.iter().find(|job| request.job_id.as_ref() == Some(&job.id)) {
            let is_same = is_same_job(&running.request, request);
            let in_use =
                || Status::invalid_argument(format!("the job id '{}' is in use for another request", running.id));
            return is_same.then(|| Err(Arc::clone(running))).ok_or_else(in_use);
        } else if self.is_stopping.load(SeqCst) && self.records.is_some() {
            return Err(Status::unavailable("the leader is handing over"));
        } else if self.is_stopping.load(SeqCst) || unfinished.len() >= UNFINISHED_JOBS {
            return Err(Status::resource_exhausted("the coordinator is full or stopping; try again later"));
        }
        let surplus = ended.len().saturating_sub(FINISHED_JOBS).min(FORGOTTEN_AT_ONCE);
        Ok(Ok(ended[..surplus].iter().map(|job| job.place.clone()).collect()))
    }

    pub async fn submit(self: Arc<Self>, request: SubmitRequest, key: String) -> Result<Arc<Submission>, Status> {
        if self.records.is_some() && request.encoded_len() > LARGEST_RECORD {
            return Err(Status::invalid_argument("the request is too large: with --etcd, the limit is 1 MiB"));
        }
        let mut admitted = self.admitted.lock().await;
        let forgotten = match self.judge(&request, &key)? {
            Ok(forgotten) => forgotten,
            Err(same) => return Ok(same),
        };
        *admitted += 1;
        let place = self.records.as_ref().map_or_else(|| admitted.to_string(), |records| records.place(*admitted));
        let record = JobRecord {
            id: request.job_id.clone().unwrap_or_else(identity::random_name),
            idempotency_key: key,
            submitted_at_ms: now(),
            request: Some(request),
            ..JobRecord::default()
        };
        if let Some(records) = &self.records {
            records.submitted(&place, record.clone(), &forgotten).await.map_err(unrecorded)?;
        }
        let job = Arc::new(Submission::new(place, record, false));
        let mut jobs = self.jobs();
        jobs.retain(|job| !forgotten.contains(&job.place));
        jobs.push(job.clone());
        if self.is_stopping.load(SeqCst) {
            job.control.interrupt(SIGTERM);
        }
        self.start(&job, Inheritance::default());
        Ok(job)
    }

    pub async fn cancel(self: Arc<Self>, job: Arc<Submission>) -> Result<Arc<Submission>, Status> {
        if let Some(records) = self.records.as_ref().filter(|_| !job.is_over()) {
            records.cancelled(&job.place).await.map_err(unrecorded)?;
        }
        job.is_cancelled.store(true, SeqCst);
        job.control.interrupt(SIGTERM);
        Ok(job)
    }

    fn start(self: &Arc<Self>, job: &Arc<Submission>, inheritance: Inheritance) {
        let (queue, started) = (self.clone(), job.clone());
        self.threads.fetch_add(1, SeqCst);
        let thread = std::thread::Builder::new().stack_size(crate::STACK_BYTES);
        if let Err(error) = thread.spawn(move || queue.run(&started, inheritance)) {
            let (queue, job) = (self.clone(), job.clone());
            self.site.runtime.spawn(async move { queue.conclude(&job, Err(error.into())).await });
        }
    }

    fn run(self: &Arc<Self>, job: &Arc<Submission>, inheritance: Inheritance) {
        let _span = tracing::info_span!("job", job_id = %job.id).entered();
        (self.site.log)(format!("job {} {}", job.id, if job.is_inherited { "taken over" } else { "started" }));
        let (queue, announced) = (self.clone(), job.clone());
        let result = job.run(&self.site, self.records.is_some(), inheritance, move |id| queue.announce(&announced, id));
        self.site.runtime.block_on(self.conclude(job, result));
    }

    /// A statement whose generated id the next leader would not know must not commit.
    fn announce(&self, job: &Submission, id: &str) {
        let is_news = identity::read_generated_id(id).is_some() && !job.is_named(id);
        if let Some(records) = self.records.as_ref().filter(|_| is_news)
            && let Err(error) = self.site.runtime.block_on(records.started(&job.place, id))
        {
            job.push(event::Kind::Warning(format!("stopping, since the job cannot be recorded: {error}")), false);
            job.control.interrupt(SIGTERM);
        }
        job.push(event::Kind::Started(id.into()), false);
    }

    async fn conclude(&self, job: &Submission, result: Result<()>) {
        let was_stopped = result.is_err() && self.is_stopping.load(SeqCst) && !job.is_cancelled.load(SeqCst);
        let end = job.ending(result);
        let recorded = match &self.records {
            None => Ok(()),
            Some(_) if was_stopped => Err(Error::new(Kind::Storage, "it was interrupted")),
            Some(records) => records.ended(&job.place, job.record(&end)).await,
        };
        match recorded {
            Err(error) if error.kind != Kind::Request => {
                (self.site.log)(format!("job {} is left to the next leader: {error}", job.id))
            }
            recorded => {
                if let Err(error) = recorded {
                    let warning =
                        format!("the job's end cannot be recorded, so the next leader will resume it: {error}");
                    job.push(event::Kind::Warning(warning), false);
                }
                (self.site.log)(format!("job {} ended with exit code {} {}", job.id, end.exit_code, end.error));
                super::logbook::job_ended(&end);
                job.push(event::Kind::Finished(end), true);
            }
        }
        self.threads.fetch_sub(1, SeqCst);
    }
}

fn is_same_job(a: &SubmitRequest, b: &SubmitRequest) -> bool {
    a.command == b.command && a.dry_run == b.dry_run && a.warehouse == b.warehouse && a.tables == b.tables
}

fn unrecorded(error: Error) -> Status {
    match error.kind {
        Kind::Request => Status::resource_exhausted(format!("the request cannot be recorded: {error}")),
        _ => Status::unavailable(format!("this coordinator no longer leads: {error}")),
    }
}
