//! What a job deletes, and when.
//!
//! The rule for failure is that a file is deleted only when it can never be committed:
//! - no journal has heard of it, and this run will not commit it; or
//! - the journal has been aborted by its owner, no other run had started to commit the plan, and the
//!   log, looked at after the abort, has no commit of the job; or
//! - the job has committed, and the commit does not hold the file.
//!
//! While a commit's outcome is unknown, nothing is deleted.

use super::attempt::Attempt;
use super::journal::Journal;
use super::{Driver, JobResult};
use crate::log::Snapshot;
use dredge_common::{Error, Kind, Result};

impl Driver<'_> {
    /// Another run made the commit, perhaps with files that this run journalled.
    pub(super) fn committed_elsewhere(&self, attempt: Option<&Attempt>, result: JobResult) -> JobResult {
        self.remove(&attempt.map(Attempt::unrecorded_files).unwrap_or_default());
        self.remove_journal();
        result
    }

    /// Cleans up after a failed attempt. If another run turns out to have committed the job, that is
    /// the result. An error here means that this run must stop.
    pub(super) fn give_up(
        &mut self,
        mut attempt: Option<Attempt>,
        error: &Error,
        is_stale: bool,
    ) -> Result<Option<JobResult>> {
        if error.kind == Kind::CommitUnknown {
            return Ok(None);
        }
        let Some(mut journal) = self.journal.take() else {
            self.remove(&attempt.as_ref().map(Attempt::files).unwrap_or_default());
            self.root.remove_if_empty();
            return match self.identity.is_chosen && error.kind == Kind::Conflict {
                true => self.committed_by_now(None)?.map(Some).ok_or_else(|| self.explained(error.clone())),
                false => Ok(None),
            };
        };
        if matches!(error.kind, Kind::Storage | Kind::Missing | Kind::Interrupted(_)) && !is_stale {
            // The files may be missing because another run has committed the job and tidied up.
            if error.kind == Kind::Missing
                && let Ok(Some(result)) = self.committed_by_now(attempt.as_ref())
            {
                return Ok(Some(result));
            }
            // A rerun can mend this, so it gets every finished task.
            if let Some(attempt) = &mut attempt {
                let _ = attempt.record(&mut journal);
                self.remove(&attempt.unrecorded_files());
            }
            self.journal = Some(journal);
            return Ok(None);
        }
        let aborted = journal.abort();
        if let Some(result) = self.committed_by_now(attempt.as_ref())? {
            return Ok(Some(result));
        }
        let doomed = |attempt: &Attempt| {
            if aborted.is_ok() && !attempt.is_shared { attempt.files() } else { attempt.unrecorded_files() }
        };
        self.remove(&attempt.as_ref().map(doomed).unwrap_or_default());
        match aborted {
            Ok(files) => self.remove(&files),
            Err(_) if matches!(error.kind, Kind::Request | Kind::Data | Kind::Unsupported) => {}
            Err(error) => return Err(error),
        }
        Ok(None)
    }

    fn committed_by_now(&self, attempt: Option<&Attempt>) -> Result<Option<JobResult>> {
        let result = Snapshot::load(self.root, None)?.map(|snapshot| self.identity.result_by(&snapshot)).transpose()?;
        Ok(result.flatten().map(|result| self.committed_elsewhere(attempt, result)))
    }

    /// Only for a job that is known to have committed.
    pub(super) fn remove_journal(&self) {
        if self.identity.is_chosen && !self.session.options.dry_run {
            self.remove(&Journal::new(self.root, &self.identity).files().unwrap_or_default());
        }
    }

    /// A file that cannot be deleted now is in no commit, and harms nobody.
    pub(super) fn remove(&self, files: &[String]) {
        if let Some(Err(error)) = (!files.is_empty()).then(|| self.root.delete(files)) {
            self.session.warn(format!("unused files are left behind: {error}"));
        }
    }
}
