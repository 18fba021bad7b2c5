//! The commands that run jobs, as SQL. The command line and the job API both come through here.

use crate::log::Log;
use crate::merge::Upsert;
use crate::sql::{self, TableName};
use crate::{Options, Outcome, Session};
use dredge_common::settings::Settings;
use dredge_common::{Result, fail};
use dredge_proto::api::SubmitRequest;
use dredge_proto::api::submit_request::Command;
use dredge_worker::Resources;

pub(crate) fn single(statement: String) -> Result<String> {
    if sql::split(&statement)?.len() > 1 {
        fail!(Request, "a condition or a list of columns cannot hold a semicolon");
    }
    Ok(statement)
}

impl Session {
    pub fn for_request(request: &SubmitRequest, resources: Resources, warn: impl Fn(String) + 'static) -> Result<Self> {
        let mut settings = Settings::default();
        request.settings.iter().try_for_each(|(name, value)| settings.set(name, value))?;
        let options = Options {
            warehouse: if request.warehouse.is_empty() { ".".into() } else { request.warehouse.clone() },
            tables: request.tables.iter().map(|(name, address)| (name.to_lowercase(), address.clone())).collect(),
            job_id: request.job_id.clone(),
            dry_run: request.dry_run,
            ..Options::default()
        };
        Self::new(options, settings, resources, warn)
    }

    /// As [`Session::run`].
    pub fn run_command(
        &mut self,
        request: &SubmitRequest,
        take: impl FnMut(Outcome, bool) -> Result<()>,
    ) -> Result<()> {
        let script = match request.command.clone() {
            None => String::new(),
            Some(Command::Maintain(maintain)) => return crate::maintain::run(self, &maintain, take),
            Some(Command::Verify(verify)) => return crate::verify::run(self, &verify, take),
            Some(Command::Sql(script)) => script,
            Some(Command::Backfill(backfill)) => return crate::pipeline::run(self, &backfill, take),
            Some(Command::Optimize(optimize)) => {
                let address = sql::quote(&self.locate(&self.table_argument(&optimize.table)?)?.to_string());
                let clauses = [
                    optimize.full.then(|| "FULL".into()),
                    optimize.predicate.map(|text| format!("WHERE {text}")),
                    optimize.zorder_by.map(|names| format!("ZORDER BY ({names})")),
                ];
                single(format!(
                    "OPTIMIZE delta.{address}\n{}",
                    clauses.into_iter().flatten().collect::<Vec<_>>().join("\n")
                ))?
            }
            Some(Command::Merge(merge)) => {
                let table = self.table_argument(&merge.table)?;
                let (sequence_by, delete_when) = (merge.sequence_by, merge.delete_when);
                return Upsert { table, source: merge.source, keys: merge.on, sequence_by, delete_when }
                    .run(self, take);
            }
        };
        self.run(&script, take)
    }

    /// A TABLE argument is a name as in SQL, unless it looks like a path or only a path has a table.
    pub(crate) fn table_argument(&self, text: &str) -> Result<TableName> {
        let exists = |name: &TableName| Log::new(&self.locate(name)?).exists();
        let (named, address) = (TableName::from_text(text), TableName::Address(text.into()));
        let is_folder = matches!(named, TableName::Named(_)) && !exists(&named)? && exists(&address).unwrap_or(false);
        Ok(if is_folder { address } else { named })
    }
}

impl TableName {
    /// A name as in SQL, unless it looks like a path.
    pub(crate) fn from_text(text: &str) -> Self {
        match text.strip_prefix("delta.`").and_then(|rest| rest.strip_suffix('`')) {
            Some(address) => Self::Address(address.into()),
            None if text.contains(['/', ':']) || text.starts_with('.') => Self::Address(text.into()),
            None => Self::Named(text.split('.').map(String::from).collect()),
        }
    }
}
