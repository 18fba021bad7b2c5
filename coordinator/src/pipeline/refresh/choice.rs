//! Picks the cheapest refresh that is still exact, from the logs and the query's plan.

use super::analysis::{Analysis, condition};
use super::input::{Forecast, Input};
use super::keys::{Keys, lie_within};
use super::progress::Progress;
use super::trace::{Touched, Tracer};
use super::{Part, Refresh};
use crate::ingest::history::{Changes, Gap, has_foreign_write};
use crate::log::Snapshot;
use dredge_common::schema::{Schema, find};
use dredge_common::{Kind, Result, fail};
use dredge_proto::Version;
use std::collections::{BTreeMap, BTreeSet};

pub enum Way {
    Nothing,
    /// Runs the query with some inputs cut down to what they gained after a version.
    Append(BTreeMap<usize, (Version, Changes)>),
    Keys(Box<Keys>),
    Slice(String),
    Full,
}

pub struct Choice {
    pub way: Way,
    pub reason: String,
    /// The tables below have to start afresh as well.
    pub is_rebuild: bool,
    /// The table is not there, or has other columns or partitions than it should.
    pub creates: bool,
    /// As it will be once the refresh has committed.
    pub progress: Progress,
}

impl Way {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Nothing => "none",
            Self::Append(_) => "append",
            Self::Keys(keys) if keys.are_partitions => "partitions",
            Self::Keys(_) => "groups",
            Self::Slice(_) => "slice",
            Self::Full => "full",
        }
    }
}

/// What a table has yet to take in.
enum Backlog {
    /// By input; only those that have any.
    Known(BTreeMap<usize, Changes>),
    Unknown {
        reason: String,
        is_rebuild: bool,
    },
}

pub struct Chooser<'a> {
    pub refresh: &'a Refresh<'a>,
    pub analysis: &'a Analysis<'a>,
    pub inputs: &'a [Input],
    pub table: Option<&'a Snapshot>,
    pub old: Option<&'a Progress>,
}

pub fn has_same_columns(a: &Schema, b: &Schema) -> bool {
    a.0.len() == b.0.len()
        && a.0.iter().zip(&b.0).all(|(a, b)| a.name == b.name && a.kind.to_string() == b.kind.to_string())
}

impl Chooser<'_> {
    pub fn choose(&self) -> Result<Choice> {
        let (refresh, columns) = (self.refresh, &self.analysis.columns);
        let slice = refresh.slice.filter(|slice| condition(refresh.session, slice, columns).is_ok());
        let mut choice = match slice {
            Some(slice) => self.sliced(slice)?,
            None => self.usual()?,
        };
        if !choice.progress.slices.is_empty() {
            let slices = choice.progress.slices.join(") OR (");
            choice.reason +=
                &format!("; rows outside ({slices}) may be from an earlier definition, until a full refresh");
        }
        Ok(choice)
    }

    /// The progress of a table that is up to date.
    fn current(&self) -> Result<Progress> {
        let mark = |input: &Input| (input.name.clone(), input.mark(&self.analysis.mentioned));
        Ok(Progress {
            definition: self.refresh.definition()?,
            inputs: self.inputs.iter().map(mark).collect(),
            files: self.analysis.files.clone(),
            ..Progress::default()
        })
    }

    pub fn full(&self, reason: impl Into<String>, is_rebuild: bool) -> Result<Choice> {
        let (creates, progress) = (self.misfit().is_some(), self.current()?);
        Ok(Choice { way: Way::Full, reason: reason.into(), is_rebuild, creates, progress })
    }

    fn partial(&self, way: Way, reason: String) -> Result<Choice> {
        let progress =
            Progress { slices: self.old.map(|old| old.slices.clone()).unwrap_or_default(), ..self.current()? };
        Ok(Choice { way, reason, is_rebuild: false, creates: false, progress })
    }

    /// Why the table cannot take the query's rows as it is.
    fn misfit(&self) -> Option<&'static str> {
        let Some(table) = self.table else { return Some("the table is new") };
        let (shape, refresh) = (&table.definition.shape, self.refresh);
        let wanted = refresh.table.partition_by.iter().filter(|_| refresh.part == Part::Accepted);
        if !has_same_columns(&shape.schema, &refresh.part.columns(&self.analysis.columns)) {
            Some("its columns changed")
        } else if !wanted.map(|name| find(&shape.schema.0, &name.value)).eq(shape
            .partitioning
            .iter()
            .copied()
            .map(Some))
        {
            Some("its partitioning changed")
        } else {
            None
        }
    }

    fn is_deterministic(&self) -> Result<bool> {
        for check in &self.refresh.table.expect {
            if condition(self.refresh.session, &check.condition.value, &self.analysis.columns)?.1 {
                return Ok(false);
            }
        }
        Ok(self.analysis.is_deterministic())
    }

    fn usual(&self) -> Result<Choice> {
        if let Some(reason) = self.misfit() {
            return self.full(reason, true);
        } else if self.refresh.is_full {
            return self.full("--full-refresh", true);
        }
        let Some(old) = self.old else { return self.full("it has no record of an earlier refresh", true) };
        if old.definition != self.refresh.definition()? {
            return self.full("its SQL or its expectations changed", true);
        } else if !self.is_deterministic()? {
            return self.full("its query is not deterministic", false);
        }
        let changes = match self.backlog(old, false)? {
            Backlog::Unknown { reason, is_rebuild } => return self.full(reason, is_rebuild),
            Backlog::Known(changes) if changes.is_empty() => {
                return self.partial(Way::Nothing, "nothing is new".into());
            }
            Backlog::Known(changes) => changes,
        };
        let names: Vec<&str> = changes.keys().map(|input| self.inputs[*input].name.as_str()).collect();
        let only_appends = changes
            .iter()
            .all(|(input, changes)| changes.only_appends() && self.inputs[*input].forecast != Forecast::Changes);
        let cause = format!("{} {}", if only_appends { "new rows in" } else { "changed rows in" }, names.join(", "));
        let changed: BTreeSet<usize> = changes.keys().copied().collect();
        if let Some(cut) = self.analysis.appended_by(&changed).filter(|_| only_appends && !old.is_ahead) {
            let gained = |input: usize| {
                let since = old.inputs.get(&self.inputs[input].name).map_or(0, |mark| mark.version);
                (input, (since, changes.get(&input).cloned().unwrap_or_default()))
            };
            return self.partial(Way::Append(cut.into_iter().map(gained).collect()), cause);
        }
        let partitioning = self.table.map(|table| table.definition.shape.partitioning.as_slice()).unwrap_or_default();
        match self.touched(&changes).map(|touched| Keys::choose(touched, &self.analysis.columns.0, partitioning)) {
            Ok(Some(keys)) => {
                let by: Vec<&str> =
                    keys.columns.iter().map(|key| self.analysis.columns.0[*key].name.as_str()).collect();
                self.partial(Way::Keys(keys.into()), format!("{cause}, followed to {}", by.join(", ")))
            }
            Ok(None) => self.full(format!("{cause}, and no column tells which rows they affect"), false),
            Err(error) => self.full(format!("{cause}, and {error}"), false),
        }
    }

    fn touched(&self, changes: &BTreeMap<usize, Changes>) -> Result<Touched> {
        let is_gross = self.old.is_some_and(|old| old.is_ahead);
        Tracer { analysis: self.analysis, inputs: self.inputs, changes, is_gross }.result()
    }

    /// `is_redefined` excuses inputs, columns and files that the old definition did not read.
    fn backlog(&self, old: &Progress, is_redefined: bool) -> Result<Backlog> {
        let unknown = |reason: String| Ok(Backlog::Unknown { reason, is_rebuild: false });
        if let Some(debt) = &old.debt {
            return unknown(debt.clone());
        } else if old.files != self.analysis.files && !is_redefined {
            return unknown("the files that it reads changed".into());
        } else if let Some(table) = self.table.filter(|table| table.version != old.first_version) {
            match has_foreign_write(table, old.first_version, &Progress::app_id())? {
                Some(false) => {}
                Some(true) => return unknown("its rows were changed or restored outside the pipeline".into()),
                None => return unknown(format!("it {}", Gap::Cleaned.told())),
            }
        }
        let mut all = BTreeMap::new();
        for (index, input) in self.inputs.iter().enumerate() {
            let (name, now) = (&input.name, input.mark(&self.analysis.mentioned));
            let gap = |gap: Gap| {
                Ok(Backlog::Unknown { reason: format!("{name} {}", gap.told()), is_rebuild: gap == Gap::Rebuilt })
            };
            let Some(snapshot) = input.snapshot.as_ref().filter(|_| input.forecast != Forecast::Rebuild) else {
                return gap(Gap::Rebuilt);
            };
            let then = match old.inputs.get(name) {
                None if is_redefined => continue,
                Some(then) if then.id == now.id && then.version <= now.version => then,
                _ => return gap(Gap::Rebuilt),
            };
            if then.columns != now.columns && !is_redefined {
                return unknown(format!("the columns of {name} changed"));
            }
            let changes = match Changes::read(snapshot, then.version)? {
                Ok(changes) if old.is_ahead || !input.is_direct => changes,
                Ok(changes) => changes.net(),
                Err(cause) => return gap(cause),
            };
            if changes.is_empty() && input.forecast == Forecast::Nothing {
                continue;
            } else if !input.is_direct {
                return unknown(format!("{name} changed, and the query reads its history"));
            } else if changes.is_vacuumed(snapshot, &self.refresh.session.resources.stores)? {
                return gap(Gap::Vacuumed);
            }
            all.insert(index, changes);
        }
        Ok(Backlog::Known(all))
    }

    /// Whether replacing the slice takes in all these changes.
    fn covers(&self, slice: &str, changes: &BTreeMap<usize, Changes>) -> Result<bool> {
        if changes.is_empty() {
            return Ok(true);
        }
        match self.touched(changes).and_then(|touched| lie_within(&touched, slice, self.analysis)) {
            Err(error) if matches!(error.kind, Kind::Request | Kind::Data | Kind::Missing) => Ok(false),
            verdict => verdict,
        }
    }

    fn sliced(&self, slice: &str) -> Result<Choice> {
        let mut choice = self.partial(Way::Slice(slice.into()), format!("--where {}", slice.trim()))?;
        if let Some(misfit) = self.misfit().filter(|_| self.table.is_some()) {
            fail!(Request, "--where cannot replace just a slice, since {misfit}; run without it to rebuild the table");
        }
        let Some(old) = self.old else {
            choice.progress.debt = Some("only a slice of it has been computed".into());
            return Ok(Choice { creates: self.table.is_none(), ..choice });
        };
        let is_redefined = old.definition != choice.progress.definition;
        let backlog = self.backlog(old, is_redefined)?;
        let is_covered = match &backlog {
            Backlog::Known(changes) => self.covers(slice, changes)?,
            Backlog::Unknown { .. } => false,
        };
        // What a slice above changed must arrive here, even where it falls outside this table's slice.
        if !is_covered && self.refresh.follows_slice && !is_redefined {
            return self.usual();
        }
        let progress = &mut choice.progress;
        if is_redefined {
            progress.slices = vec![slice.trim().into()];
        } else if !progress.slices.is_empty() && !progress.slices.iter().any(|known| known == slice.trim()) {
            progress.slices.push(slice.trim().into());
        }
        match backlog {
            _ if is_covered => return Ok(choice),
            Backlog::Unknown { reason, .. } => progress.debt = Some(reason),
            Backlog::Known(_) => {
                progress.is_ahead = true;
                for (name, mark) in &mut progress.inputs {
                    mark.version = old.inputs.get(name).map_or(mark.version, |then| then.version);
                }
            }
        }
        choice.reason += "; changes outside the slice wait for the next run";
        Ok(choice)
    }
}
