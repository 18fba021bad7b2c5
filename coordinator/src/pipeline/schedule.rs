//! Runs each table as soon as its inputs are done, a few side by side: once, or until it is stopped.

use super::lull::{self, Lull};
use super::step::{Done, Step};
use super::upkeep::{self, Occasion};
use super::{Run, Take};
use crate::job::JobResult;
use crate::{Outcome, STACK_BYTES, Session};
use dredge_common::control::Control;
use dredge_common::{Error, Kind, Result};
use dredge_worker::Resources;
use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use std::time::{Duration, Instant};

/// Each job uses every core and gets a share of the memory, so more than a few at once gain nothing.
const LANES: usize = 4;
/// How soon a signal is noticed.
const TICK: Duration = Duration::from_millis(20);

enum Message {
    Warning(String),
    Job(JobResult),
    End(usize, Result<Done>),
}

/// What is done for a table, given its session, whether it follows a slice, and where results go.
type Work<'a> = &'a (dyn Fn(usize, &mut Session, bool, &dyn Fn(JobResult)) -> Result<Done> + Sync);

/// How one pass over the tables went. A table that is in neither was held up by a failure above it.
#[derive(Default)]
struct Pass {
    done: BTreeMap<usize, Done>,
    /// In the order in which they happened.
    failed: Vec<(usize, Error)>,
}

struct Scheduler<'a> {
    run: &'a Run<'a>,
    session: &'a Session,
    lanes: usize,
    lull: Lull,
}

impl<'a> Scheduler<'a> {
    fn new(run: &'a Run<'a>, session: &'a Session) -> Self {
        let depths = run.graph.depths();
        let abreast = |index: &usize| run.selected.iter().filter(|other| depths[**other] == depths[*index]).count();
        let widest = run.selected.iter().map(abreast).max().unwrap_or(1);
        Self {
            run,
            session,
            lanes: if session.options.is_simulated { 1 } else { widest.min(LANES) },
            lull: Lull::default(),
        }
    }

    /// Tables that run side by side count their bytes apart. Workers know only the job's own control.
    fn resources(&self) -> Resources {
        let all = self.run.origin.resources.clone();
        match self.lanes {
            _ if self.run.origin.seat.is_some() => all,
            1 => all,
            lanes => Resources { control: Arc::default(), memory: all.memory / lanes as u64, ..all },
        }
    }

    /// Passes a signal down to the running tables, and their progress up.
    fn relay(&self, running: &BTreeMap<usize, Arc<Control>>) {
        let whole = &self.session.resources.control;
        if running.values().all(|control| Arc::ptr_eq(control, whole)) {
            return;
        }
        if let Err(Error { kind: Kind::Interrupted(signal), .. }) = whole.check() {
            running.values().for_each(|control| _ = control.interrupt(signal));
        }
        let names: Vec<&str> = running.keys().map(|index| self.run.graph.vertices[*index].name()).collect();
        let parts: Vec<_> = running.values().map(|control| control.progress()).collect();
        whole.begin(&names.join(", "), parts.iter().map(|part| part.total).sum());
        whole.advance(parts.iter().map(|part| part.done).sum());
    }

    /// Does `work` for `tables`. With `is_ordered`, each waits for those of its inputs that are among them.
    fn pass(
        &self,
        tables: &[usize],
        is_ordered: bool,
        work: Work,
        take: &mut dyn FnMut(JobResult) -> Result<()>,
    ) -> Result<Pass> {
        let (run, control) = (self.run, &self.session.resources.control);
        let (mut pass, mut waiting, mut running, mut taken) =
            (Pass::default(), tables.to_vec(), BTreeMap::new(), Ok(()));
        let (sender, receiver) = channel();
        let inputs =
            |index: usize| run.graph.vertices[index].upstream().filter(|above| is_ordered && tables.contains(above));
        std::thread::scope(|scope| {
            loop {
                let ready = waiting.iter().position(|index| inputs(*index).all(|above| pass.done.contains_key(&above)));
                if let Some(ready) =
                    ready.filter(|_| running.len() < self.lanes && control.check().is_ok() && taken.is_ok())
                {
                    let (index, resources, sender) = (waiting.remove(ready), self.resources(), sender.clone());
                    let (own, follows_slice) =
                        (resources.control.clone(), inputs(index).any(|above| pass.done[&above].is_sliced));
                    let thread = std::thread::Builder::new().stack_size(STACK_BYTES);
                    let span = tracing::Span::current();
                    let job = move || span.in_scope(|| perform(run, index, follows_slice, resources, work, sender));
                    match thread.spawn_scoped(scope, job) {
                        Ok(_) => _ = running.insert(index, own),
                        Err(error) => pass.failed.push((index, error.into())),
                    }
                    continue;
                } else if running.is_empty() {
                    break;
                }
                match receiver.recv_timeout(TICK) {
                    Ok(Message::Warning(text)) => self.session.warn(text),
                    Ok(Message::Job(result)) => taken = taken.clone().and(take(result)),
                    Ok(Message::End(index, result)) => {
                        running.remove(&index);
                        match result {
                            Ok(done) => _ = pass.done.insert(index, done),
                            Err(error) => pass.failed.push((index, error)),
                        }
                    }
                    Err(_) => {}
                }
                self.relay(&running);
            }
        });
        control.begin("", 0);
        taken.map(|()| pass)
    }

    /// Refreshes every table, and only then sees to their files, so that new rows reach the end first.
    fn round(
        &self,
        occasion: impl Fn(&Pass) -> Option<Occasion>,
        take: &mut dyn FnMut(JobResult) -> Result<()>,
    ) -> Result<Pass> {
        let (run, lull) = (self.run, &self.lull);
        let refresh: Work = &|index, session, follows_slice, emit| {
            let heads = run.interval.map(|_| lull::heads(run, index, session)).transpose()?.flatten();
            if heads.as_ref().is_some_and(|heads| lull.lasts(index, heads)) {
                return Ok(Done::default());
            }
            let done = Step { run, index, follows_slice, emit }.run(session)?;
            heads.into_iter().filter(|_| !done.has_committed).for_each(|heads| lull.begin(index, heads));
            Ok(done)
        };
        let mut pass = self.pass(&run.selected, true, refresh, take)?;
        let Some(occasion) = occasion(&pass) else { return Ok(pass) };
        let optimize: Work = &|index, session, _, emit| {
            upkeep::optimize(session, &run.graph.vertices[index], occasion)?.into_iter().for_each(emit);
            Ok(Done::default())
        };
        let is_wanted = |index: &usize| upkeep::is_wanted(&run.graph.vertices[*index], occasion);
        let tables: Vec<usize> = pass.done.keys().copied().filter(is_wanted).collect();
        pass.failed.extend(self.pass(&tables, false, optimize, take)?.failed);
        Ok(pass)
    }

    /// One error for all that went wrong, of the kind of the first.
    fn verdict(&self, pass: &Pass) -> Result<()> {
        let name = |index: &usize| self.run.graph.vertices[*index].name();
        let mut lines: Vec<String> =
            pass.failed.iter().map(|(index, error)| format!("{}: {error}", name(index))).collect();
        let has_run =
            |index: &usize| pass.done.contains_key(index) || pass.failed.iter().any(|(failed, _)| failed == index);
        let skipped: Vec<&str> = self.run.selected.iter().filter(|index| !has_run(index)).map(name).collect();
        lines.extend((!skipped.is_empty()).then(|| format!("not run: {}", skipped.join(", "))));
        let stop = self.session.resources.control.check().err().filter(|_| !lines.is_empty());
        match stop.as_ref().or(pass.failed.first().map(|(_, error)| error)) {
            Some(first) if pass.failed.is_empty() => {
                Err(Error::new(first.kind, format!("{first}; {}", lines.concat())))
            }
            Some(first) => Err(Error::new(first.kind, lines.join("\n"))),
            None => Ok(()),
        }
    }
}

/// On the table's own thread.
fn perform(run: &Run, index: usize, follows_slice: bool, resources: Resources, work: Work, sender: Sender<Message>) {
    let warnings = sender.clone();
    let result = catch_unwind(AssertUnwindSafe(|| {
        let mut session = run.origin.session(resources, move |text| _ = warnings.send(Message::Warning(text)))?;
        work(index, &mut session, follows_slice, &|result| _ = sender.send(Message::Job(result)))
    }));
    let crashed = |_| Err(Error::internal("the job crashed; DREDGE_DEBUG=1 shows where"));
    let _ = sender.send(Message::End(index, result.unwrap_or_else(crashed)));
}

pub fn once(run: &Run, session: &Session, take: Take) -> Result<()> {
    let scheduler = Scheduler::new(run, session);
    let last = run.selected.last().map(|index| run.graph.vertices[*index].root.to_string());
    let pass = scheduler.round(|_| Some(Occasion::End), &mut |result| {
        let is_last = Some(&result.table) == last.as_ref();
        take(Outcome::Job(result), is_last)
    })?;
    scheduler.verdict(&pass)
}

/// A failure is reported when it is new, and tried again at every poll. Only a signal ends it: with the
/// error of a table that is still failing, or else as interrupted.
pub fn continuously(run: &Run, session: &Session, interval: Duration, take: Take) -> Result<()> {
    let (scheduler, control) = (Scheduler::new(run, session), &session.resources.control);
    let (mut standing, mut is_tidy): (Option<Error>, bool) = (None, false);
    let is_busy = |pass: &Pass| pass.done.values().any(|done| done.has_committed);
    loop {
        let started = Instant::now();
        let occasion =
            |pass: &Pass| if is_busy(pass) { Some(Occasion::Busy) } else { (!is_tidy).then_some(Occasion::Lull) };
        let pass = scheduler.round(occasion, &mut |result| match result.version {
            Some(_) => take(Outcome::Job(result), false),
            None => Ok(()),
        })?;
        if control.check().is_ok() {
            let failure = scheduler.verdict(&pass).err();
            let is_new = |error: &&Error| standing.as_ref().is_none_or(|known| known.message != error.message);
            failure
                .iter()
                .filter(is_new)
                .for_each(|error| session.warn(format!("{error}\ntrying again at every poll")));
            is_tidy = !is_busy(&pass) && failure.is_none();
            standing = failure;
        }
        let has_more = pass.done.values().any(|done| done.has_more);
        while !has_more && started.elapsed() < interval && control.check().is_ok() {
            std::thread::sleep(TICK.min(interval.saturating_sub(started.elapsed())));
        }
        if let Err(stop) = control.check() {
            return Err(standing.unwrap_or(stop));
        }
    }
}
