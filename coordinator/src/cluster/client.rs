//! The job API from the command line's side: a job on a cluster gives the same outcomes as one here.

use super::watch::Watch;
use crate::job::identity;
use crate::{Outcome, sql};
use dredge_common::control::Control;
use dredge_common::network::{self, Coordinators, Leader};
use dredge_common::{Error, Kind, Result};
use dredge_proto::api::jobs_client::JobsClient;
use dredge_proto::api::submit_request::Command;
use dredge_proto::api::{self, JobName, SubmitRequest};
use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::runtime::Handle;
use tonic::transport::Channel;
use tonic::{Code, Response, Status};

/// How long a client waits for an election.
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct Client {
    coordinators: Coordinators,
    leader: Rc<RefCell<Option<Rc<Leader>>>>,
    pub(super) runtime: Handle,
    /// Shows the job's progress, and stops it.
    pub(super) control: Arc<Control>,
    pub(super) warn: Rc<dyn Fn(String)>,
}

/// Why a call failed.
pub(super) enum Failure {
    /// It had no effect.
    Refused(Error),
    /// It may have had.
    Lost(Error),
}

impl From<Failure> for Error {
    fn from((Failure::Refused(error) | Failure::Lost(error)): Failure) -> Self {
        error
    }
}

fn writing_statements(request: &SubmitRequest) -> usize {
    let script = match &request.command {
        Some(Command::Sql(script)) => script,
        Some(Command::Verify(_)) => return 0,
        _ => return 1,
    };
    let sources = sql::split(script).unwrap_or_default();
    sources.iter().filter(|source| sql::parse(source).is_ok_and(|statement| statement.is_job())).count()
}

pub(super) fn unknown(cause: &Error, rerun_id: Option<&str>) -> Error {
    let advice = rerun_id.map_or("Look at `dredge jobs list`, or at the table's history.".into(), |id| {
        format!("Run the same command with --job-id {id}, which applies it exactly once.")
    });
    Error::new(Kind::CommitUnknown, format!("it is unknown whether the job has committed: {cause}\n{advice}"))
}

impl Client {
    /// `urls` are split by commas.
    pub fn new(urls: &str, control: &Arc<Control>, warn: impl Fn(String) + 'static) -> Result<Self> {
        Ok(Self {
            coordinators: Coordinators::new(urls)?,
            leader: Rc::default(),
            runtime: sql::runtime(1)?,
            control: control.clone(),
            warn: Rc::new(warn),
        })
    }

    fn search(&self, control: &Control) -> Result<Rc<Leader>> {
        let leader = Rc::new(self.runtime.block_on(self.coordinators.leader(PATIENCE, control))?);
        self.leader.replace(Some(leader.clone()));
        Ok(leader)
    }

    pub(super) fn leader(&self) -> Result<Rc<Leader>> {
        let known = self.leader.borrow().clone();
        known.map_or_else(|| self.search(&self.control), Ok)
    }

    /// A signal does not end this search, since only the next leader can cancel the job.
    pub(super) fn replace_leader(&self) -> Result<Rc<Leader>> {
        self.search(&Control::default())
    }

    /// Makes a call that may be repeated, to whichever coordinator leads.
    pub(super) fn call<T, F>(&self, call: impl Fn(JobsClient<Channel>) -> F) -> Result<T, Failure>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let (mut leader, started) = (self.leader().map_err(Failure::Refused)?, Instant::now());
        loop {
            let jobs = JobsClient::new(leader.channel.clone()).max_decoding_message_size(network::LARGEST_MESSAGE);
            let status = match self.runtime.block_on(call(jobs)) {
                Ok(response) => return Ok(response.into_inner()),
                Err(status) => status,
            };
            let refused = |kind| Err(Failure::Refused(Error::new(kind, status.message())));
            match status.code() {
                Code::InvalidArgument | Code::NotFound | Code::OutOfRange => return refused(Kind::Request),
                Code::ResourceExhausted => return refused(Kind::Storage),
                _ if leader.is_durable && started.elapsed() < PATIENCE => {
                    std::thread::sleep(Duration::from_millis(100))
                }
                _ => {
                    let message =
                        format!("cannot reach the coordinator {}: {}", leader.url, network::root_cause(&status));
                    return Err(Failure::Lost(Error::new(Kind::Storage, message)));
                }
            }
            leader = self.replace_leader().map_err(Failure::Lost)?;
        }
    }

    pub fn list(&self) -> Result<Vec<api::Job>> {
        Ok(self.call(|mut jobs| async move { jobs.list(api::ListRequest {}).await })?.jobs)
    }

    pub fn get(&self, id: &str) -> Result<api::Job> {
        Ok(self.call(|mut jobs| async move { jobs.get(JobName { id: id.into() }).await })?)
    }

    pub fn cancel(&self, id: &str) -> Result<api::Job> {
        Ok(self.call(|mut jobs| async move { jobs.cancel(JobName { id: id.into() }).await })?)
    }

    /// Runs a command on the cluster.
    pub fn run(&self, mut request: SubmitRequest, take: impl FnMut(Outcome, bool) -> Result<()>) -> Result<()> {
        let writes = if request.dry_run { 0 } else { writing_statements(&request) };
        // If contact is lost the script goes on, and only an id of its own can tell a rerun how far it got.
        if writes > 1 {
            request.job_id.get_or_insert_with(|| format!("script-{}", identity::random_name()));
        }
        // Connecting first tells a coordinator that is down from one that is lost with the request.
        self.search(&self.control)?;
        let key: tonic::metadata::AsciiMetadataValue =
            uuid::Uuid::new_v4().to_string().parse().map_err(Error::internal)?;
        let submitted = self.call(|mut jobs| {
            let mut request = tonic::Request::new(request.clone());
            request.metadata_mut().insert(network::IDEMPOTENCY_KEY, key.clone());
            async move { jobs.submit(request).await }
        });
        match submitted {
            Ok(job) => Watch::owning(self, &job.id, request.job_id, writes > 0).follow(take),
            Err(Failure::Lost(cause)) if writes > 0 => Err(unknown(&cause, request.job_id.as_deref())),
            Err(failure) => Err(failure.into()),
        }
    }

    /// Follows a job from its start to its end, and ends as it did.
    pub fn watch(&self, id: &str, take: impl FnMut(Outcome, bool) -> Result<()>) -> Result<()> {
        Watch::new(self, id).follow(take)
    }
}
