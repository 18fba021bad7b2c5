//! The job API from the command line's side: a job on a cluster gives the same outcomes as one here.

use crate::job::identity;
use crate::{Outcome, sql};
use dredge_common::control::Control;
use dredge_common::{Error, Kind, Result, network};
use dredge_proto::api::jobs_client::JobsClient;
use dredge_proto::api::submit_request::Command;
use dredge_proto::api::{self, Event, JobName, SubmitRequest, event};
use dredge_worker::rows;
use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use tokio::runtime::Handle;
use tonic::transport::Channel;
use tonic::{Code, Status, Streaming};

#[derive(Clone)]
pub struct Client {
    url: String,
    jobs: JobsClient<Channel>,
    runtime: Handle,
    /// Shows the job's progress, and stops it.
    control: Arc<Control>,
    warn: Rc<dyn Fn(String)>,
}

struct Watch {
    client: Client,
    id: String,
    events: Streaming<Event>,
    /// The watcher submitted the job, so stopping the watcher cancels it.
    is_owner: bool,
    is_cancelled: bool,
    /// With this id, the command can be run again safely.
    rerun_id: Option<String>,
    is_writing: bool,
}

fn writing_statements(request: &SubmitRequest) -> usize {
    let Some(Command::Sql(script)) = &request.command else { return 1 };
    let sources = sql::split(script).unwrap_or_default();
    sources.iter().filter(|source| sql::parse(source).is_ok_and(|statement| statement.is_job())).count()
}

impl Client {
    pub fn new(url: &str, control: &Arc<Control>, warn: impl Fn(String) + 'static) -> Result<Self> {
        let runtime = sql::runtime(1)?;
        let jobs = JobsClient::new(runtime.block_on(async { network::channel(url) })?)
            .max_decoding_message_size(network::LARGEST_MESSAGE);
        Ok(Self { url: url.into(), jobs, runtime, control: control.clone(), warn: Rc::new(warn) })
    }

    fn wait<T>(&self, call: impl Future<Output = Result<tonic::Response<T>, Status>>) -> Result<T> {
        self.runtime.block_on(call).map(tonic::Response::into_inner).map_err(|status| match status.code() {
            Code::InvalidArgument | Code::NotFound | Code::OutOfRange => Error::new(Kind::Request, status.message()),
            _ => Error::new(Kind::Storage, format!("cannot reach the coordinator {}: {}", self.url, status.message())),
        })
    }

    pub fn list(&self) -> Result<Vec<api::Job>> {
        Ok(self.wait(self.jobs.clone().list(api::ListRequest {}))?.jobs)
    }

    pub fn get(&self, id: &str) -> Result<api::Job> {
        self.wait(self.jobs.clone().get(JobName { id: id.into() }))
    }

    pub fn cancel(&self, id: &str) -> Result<api::Job> {
        self.wait(self.jobs.clone().cancel(JobName { id: id.into() }))
    }

    /// Runs a command on the cluster.
    pub fn run(&self, mut request: SubmitRequest, take: impl FnMut(Outcome, bool) -> Result<()>) -> Result<()> {
        let writes = if request.dry_run { 0 } else { writing_statements(&request) };
        // If contact is lost the script goes on, and only an id of its own can tell a rerun how far it got.
        if writes > 1 {
            request.job_id.get_or_insert_with(|| format!("script-{}", identity::random_name()));
        }
        // Connecting first tells a coordinator that is down from one that is lost with the request.
        self.get("").map(drop).or_else(|error| if error.kind == Kind::Request { Ok(()) } else { Err(error) })?;
        let rerun_id = request.job_id.clone();
        let doubt = |error: Error| {
            if error.kind == Kind::Storage && writes > 0 { unknown(&error, rerun_id.as_deref()) } else { error }
        };
        let watch =
            self.wait(self.jobs.clone().submit(request)).and_then(|job| self.open(&job.id, true)).map_err(doubt)?;
        Watch { rerun_id, is_writing: writes > 0, ..watch }.follow(take)
    }

    /// Follows a job from its start to its end, and ends as it did.
    pub fn watch(&self, id: &str, take: impl FnMut(Outcome, bool) -> Result<()>) -> Result<()> {
        self.open(id, false)?.follow(take)
    }

    fn open(&self, id: &str, is_owner: bool) -> Result<Watch> {
        let events = self.wait(self.jobs.clone().watch(api::WatchRequest { id: id.into(), takes_rows: is_owner }))?;
        Ok(Watch {
            client: self.clone(),
            id: id.into(),
            events,
            is_owner,
            is_cancelled: false,
            rerun_id: None,
            is_writing: false,
        })
    }
}

fn unknown(cause: &Error, rerun_id: Option<&str>) -> Error {
    let advice = rerun_id.map_or("Look at `dredge jobs list`, or at the table's history.".into(), |id| {
        format!("Run the same command with --job-id {id}, which applies it exactly once.")
    });
    Error::new(Kind::CommitUnknown, format!("it is unknown whether the job has committed: {cause}\n{advice}"))
}

impl Watch {
    /// The next event that gives something; `None` once the job has succeeded.
    fn next(&mut self) -> Result<Option<(event::Kind, bool)>> {
        let control = &self.client.control;
        loop {
            if !self.is_owner {
                control.check()?;
            } else if control.check().is_err() && !std::mem::replace(&mut self.is_cancelled, true) {
                let _ = self.client.cancel(&self.id);
            }
            let Ok(Some(Event { kind, is_last })) = self.client.runtime.block_on(self.events.message()) else {
                let lost = Error::new(Kind::Storage, format!("lost contact with the coordinator {}", self.client.url));
                return Err(if self.is_writing { unknown(&lost, self.rerun_id.as_deref()) } else { lost });
            };
            match kind {
                Some(event::Kind::Warning(text)) => (self.client.warn)(text),
                Some(event::Kind::Started(id)) => self.rerun_id = Some(id),
                Some(event::Kind::Progress(progress)) => {
                    control.begin(&progress.phase, progress.total);
                    control.advance(progress.done);
                }
                Some(event::Kind::Finished(job)) => {
                    control.begin("", 0);
                    // A job that this process's own signal stopped exits as a local one would.
                    let own =
                        control.check().err().map(|error| error.kind).filter(|_| job.state() == api::State::Cancelled);
                    return Kind::of_exit_code(job.exit_code as u8)
                        .map_or(Ok(None), |kind| Err(Error::new(own.unwrap_or(kind), job.error)));
                }
                Some(kind) => {
                    control.begin("", 0);
                    return Ok(Some((kind, is_last)));
                }
                None => {}
            }
        }
    }

    fn follow(self, mut take: impl FnMut(Outcome, bool) -> Result<()>) -> Result<()> {
        let watch = Rc::new(RefCell::new(self));
        let mut is_within_rows = false;
        loop {
            let next = watch.borrow_mut().next()?;
            match next {
                None => return Ok(()),
                Some((event::Kind::Result(json), is_last)) => {
                    take(Outcome::Job(serde_json::from_str(&json)?), is_last)?
                }
                // Whoever took the rows may have stopped early; the rest are skipped here.
                Some((event::Kind::Rows(_), _)) if is_within_rows => {}
                Some((event::Kind::Rows(stream), is_last)) => {
                    let schema = rows::decode(stream.into())?
                        .first()
                        .map(|batch| batch.schema())
                        .ok_or_else(|| Error::internal("rows have no schema"))?;
                    let (source, ended) = (watch.clone(), Rc::new(std::cell::Cell::new(false)));
                    let has_ended = ended.clone();
                    let next = move || match source.borrow_mut().next() {
                        Ok(Some((event::Kind::Rows(stream), _))) => {
                            Some(rows::decode(stream.into()).map(|mut batches| batches.swap_remove(0)))
                        }
                        other => {
                            has_ended.set(true);
                            other.err().map(Err)
                        }
                    };
                    take(Outcome::Rows(schema, Box::new(std::iter::from_fn(next).fuse())), is_last)?;
                    is_within_rows = !ended.get();
                }
                Some(_) => is_within_rows = false,
            }
        }
    }
}
