//! Several coordinators, of which one leads.
//!
//! Each holds a key in etcd under a lease, and the oldest key leads. A new leader reads the queue
//! from etcd and runs every unfinished job again under its job id, so the job's journal hands it the
//! finished tasks. One that loses its lease stops its jobs, and goes to the end of the line.
//!
//! The election only decides who should work. A frozen leader wakes in the middle of whatever it was
//! doing, so safety rests elsewhere: etcd refuses its writes to the queue ([`Lease::apply`]), its
//! successor's claim shuts it out of each job's journal, and so of deleting files, and every commit
//! first looks through the log for the job's id.

use super::etcd::Etcd;
use super::lease::{self, Lease};
use super::queue::Queue;
use super::records::Records;
use super::server::Node;
use dredge_common::{Error, Result};
use std::cell::RefCell;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::time::{sleep, timeout};

const LOOK_EVERY: Duration = Duration::from_millis(250);
/// For jobs to journal their finished tasks, before the next leader takes them anyway.
const HAND_OVER_WITHIN: Duration = Duration::from_secs(5);
/// A leader that lasts this long is not killed by its jobs, or leaves time to cancel them.
const SETTLED_AFTER: Duration = Duration::from_secs(30);

pub struct Election<'a> {
    pub node: &'a Node,
    pub etcd: Arc<Etcd>,
    /// This coordinator's.
    pub url: &'a str,
    pub lease: Duration,
    pub last_report: RefCell<String>,
}

impl Election<'_> {
    /// Takes part until the process is asked to stop.
    pub async fn run(&self) {
        loop {
            let lease = tokio::select! {
                biased;
                () = self.node.stop_asked() => return,
                lease = self.join() => Arc::new(lease),
            };
            let cause = tokio::select! {
                cause = lease.keep() => cause.message,
                cause = self.follow(&lease) => cause.message,
                () = self.hand_over(&lease) => "it is stopping".into(),
            };
            lease.end();
            if let Some(queue) = self.node.lead(None).await {
                queue.stop();
                self.report(format!("no longer leading: {cause}"));
            }
            lease.revoke().await;
        }
    }

    /// Logs a state when it changes.
    fn report(&self, state: String) {
        if self.last_report.replace(state.clone()) != state {
            (self.node.site.log)(state);
        }
    }

    async fn join(&self) -> Lease {
        loop {
            // Clients are sent on to the leader even while etcd grants no lease.
            let taken = async {
                self.look().await?;
                Lease::take(&self.etcd, self.url, self.lease).await
            };
            match taken.await {
                Ok(lease) => return lease,
                Err(error) => self.report(format!("waiting for {error}")),
            }
            sleep(4 * LOOK_EVERY).await;
        }
    }

    /// The revisions of the line of succession.
    async fn look(&self) -> Result<Vec<i64>> {
        let candidates = lease::candidates(&self.etcd).await.inspect_err(|_| self.node.view().leader = None)?;
        let mut view = self.node.view();
        view.coordinators = candidates.iter().map(|candidate| candidate.url.clone()).collect();
        view.leader = view.coordinators.first().filter(|url| *url != self.url).cloned();
        Ok(candidates.iter().map(|candidate| candidate.revision).collect())
    }

    /// Waits for this coordinator's turn, and leads. Returns if its key is gone.
    async fn follow(&self, lease: &Arc<Lease>) -> Error {
        let (mut is_leading, mut unsettled_since) = (false, None);
        loop {
            let place = self.look().await.map(|line| line.iter().position(|revision| *revision == lease.revision));
            let stepped = match place {
                Ok(None) => return lease::lapsed(),
                _ if is_leading => Ok(()),
                Ok(Some(0)) => self
                    .take_over(lease)
                    .await
                    .inspect(|()| (is_leading, unsettled_since) = (true, Some(Instant::now()))),
                Ok(Some(_)) => {
                    let leader = self.node.view().coordinators[0].clone();
                    self.report(format!("standing by; the leader is {leader}"));
                    Ok(())
                }
                Err(error) => Err(error),
            };
            stepped.unwrap_or_else(|error| self.report(format!("waiting for {error}")));
            if unsettled_since.take_if(|since| since.elapsed() > SETTLED_AFTER).is_some() {
                Records { lease: lease.clone() }.settled().await;
            }
            sleep(LOOK_EVERY).await;
        }
    }

    async fn take_over(&self, lease: &Arc<Lease>) -> Result<()> {
        let records = Records { lease: lease.clone() };
        let (jobs, takeovers) = (records.load().await?, records.take_over().await?);
        let queue = Queue::restored(&self.node.site, records, jobs);
        self.node.lead(Some(queue.clone())).await;
        let unfinished = queue.jobs().iter().filter(|job| !job.is_over()).count();
        self.report(format!("leading, with {unfinished} unfinished jobs"));
        queue.resume(&takeovers);
        Ok(())
    }

    async fn hand_over(&self, lease: &Arc<Lease>) {
        self.node.stop_asked().await;
        if let Ok(queue) = self.node.queue() {
            queue.stop();
            let records = Records { lease: lease.clone() };
            let _ = timeout(HAND_OVER_WITHIN, futures::future::join(queue.idle(), records.settled())).await;
        }
    }
}
