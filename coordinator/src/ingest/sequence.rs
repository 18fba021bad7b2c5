//! Events in order: the SQL that picks those that count, and the MERGE that applies them.

use super::deleted::{DELETED, Deleted};
use super::plan_sql;
use crate::job::{Job, Planning};
use crate::scan::Provider;
use crate::sql::{self, Source, Statement, quote};
use dredge_common::schema::{Field, Shape};
use dredge_common::{Error, Result};
use dredge_proto::Plan;

/// The relation of the events that count. It has one more column, `__dredge_delete`.
pub(super) const LATEST: &str = "__dredge_latest";
/// In a table that keeps history, the sequence values from which and until which a row held.
pub(super) const START: &str = "__start_at";
pub(super) const END: &str = "__end_at";

pub struct Sequence<'a> {
    /// Gives keys and sequence their types. It may lack the sequence.
    pub shape: &'a Shape,
    pub keys: Vec<Vec<String>>,
    /// Without it, a key may have only one event.
    pub by: Option<Vec<String>>,
    /// A condition on an event.
    pub delete_when: Option<&'a str>,
    pub keeps_history: bool,
}

fn quoted(path: &[String]) -> String {
    path.iter().map(|name| quote(name)).collect::<Vec<_>>().join(".")
}

fn plan_merge(planning: &mut Planning, text: &str) -> Result<Plan> {
    match sql::parse(&Source::single(text)?)? {
        Statement::Merge(merge) => merge.plan(planning),
        _ => Err(Error::internal(format!("{text} is not a MERGE"))),
    }
}

impl Sequence<'_> {
    /// Rows are told apart, and put in order, by the values that the table would hold.
    pub(super) fn typed(&self, prefix: &str, path: &[String]) -> String {
        match self.shape.resolve(path) {
            Ok((_, field)) if !field.kind.is_nested() => format!("CAST({prefix}{} AS {})", quoted(path), field.kind),
            _ => format!("{prefix}{}", quoted(path)),
        }
    }

    fn each_key(&self, text: impl Fn(&[String]) -> String, separator: &str) -> String {
        self.keys.iter().map(|key| text(key)).collect::<Vec<_>>().join(separator)
    }

    /// Whether events can be compared with those of earlier batches, and deletions be remembered.
    pub fn spans_batches(&self) -> bool {
        let is_plain = |path: &Vec<String>| self.shape.resolve(path).is_ok_and(|(_, field)| !field.kind.is_nested());
        self.by.as_ref().is_some_and(is_plain) && self.keys.iter().all(is_plain)
    }

    /// The last event of each key, or for a history one for each of its sequence values. A deletion wins a tie.
    pub fn latest(&self, relation: &str) -> String {
        let is_deletion = self.delete_when.map_or("false".into(), |condition| format!("(\n{condition}\n) IS TRUE"));
        let order = self.by.as_ref().map(|path| match self.keeps_history {
            true => format!(", {} ORDER BY __dredge_delete DESC", self.typed("", path)),
            false => format!("ORDER BY {} DESC NULLS LAST, __dredge_delete DESC", self.typed("", path)),
        });
        let ranked = format!(
            "SELECT *, row_number() OVER (PARTITION BY {} {}) AS __dredge_rank\nFROM (SELECT *, {is_deletion} AS __dredge_delete FROM {relation})",
            self.each_key(|key| self.typed("", key), ", "),
            order.as_deref().unwrap_or_default(),
        );
        let keeps = if order.is_some() {
            "__dredge_rank = 1".into()
        } else {
            let values = self.each_key(|key| format!("{}, {}", serde_json::json!(key.join(".")), quoted(key)), ", ");
            format!(
                "dredge_check(true, __dredge_rank = 1, 'multiple source rows have one key, and no --sequence-by chooses among them', {values})"
            )
        };
        format!("SELECT * FROM ({ranked}) WHERE {keeps}")
    }

    /// The statement that applies the result of [`Self::latest`] to a table of current rows.
    pub fn merge(&self, table: &str, source: &str) -> String {
        // A table that keeps the sequence also ignores an event older than its row.
        let is_newer = match self.by.as_ref().filter(|path| self.shape.resolve(path).is_ok()) {
            Some(path) => format!("(t.{0} IS NULL OR {1} >= t.{0})", quoted(path), self.typed("s.", path)),
            None => "true".into(),
        };
        let on = self.each_key(|key| format!("t.{} <=> {}", quoted(key), self.typed("s.", key)), " AND ");
        let mut sql = format!("MERGE INTO {table} t\nUSING ({source}) s\nON {on}\n");
        if self.delete_when.is_some() {
            sql += &format!("WHEN MATCHED AND s.__dredge_delete AND {is_newer} THEN DELETE\n");
        }
        sql + &format!(
            "WHEN MATCHED AND {is_newer} THEN UPDATE SET *\nWHEN NOT MATCHED AND NOT s.__dredge_delete THEN INSERT *"
        )
    }

    fn sequence(&self, prefix: &str) -> String {
        self.typed(prefix, self.by.as_deref().unwrap_or_default())
    }

    /// The whole table, if [`LATEST`] has all the events that there ever were.
    pub(super) fn rebuilt(&self) -> String {
        let (keys, sequence) = (self.each_key(quoted, ", "), self.sequence(""));
        let rows = match self.keeps_history {
            true => format!(
                "(SELECT *, {sequence} AS {START}, lead({sequence}) OVER (PARTITION BY {keys} ORDER BY {sequence}) AS {END} FROM {LATEST})"
            ),
            false => LATEST.into(),
        };
        format!("SELECT * FROM {rows} WHERE NOT __dredge_delete")
    }

    fn merge_current(&self, deleted: &Deleted) -> String {
        let source = match deleted.are_any {
            false => format!("SELECT * FROM {LATEST}"),
            true => format!(
                "SELECT e.* FROM {LATEST} e LEFT JOIN {DELETED} d ON {} = d.__dredge_digest \
                 WHERE e.__dredge_delete OR d.__dredge_digest IS NULL OR {} > d.__dredge_at",
                deleted.digest("e."),
                self.sequence("e.")
            ),
        };
        self.merge("t", &source)
    }

    /// For each key in the batch, lays its new events, its rows and its remembered deletions on one line. A row
    /// lasts until the next point on it, so a late event splits the row that spanned it.
    fn merge_history(&self, deleted: &Deleted, columns: &[Field]) -> String {
        let keys = |prefix: &str| self.each_key(|key| format!("{prefix}{}", quoted(key)), ", ");
        let same = |a: &str, b: &str| self.each_key(|key| format!("{a}.{0} <=> {b}.{0}", quoted(key)), " AND ");
        let (own, touched) = (keys(""), format!("(SELECT DISTINCT {} FROM {LATEST})", keys("")));
        let mut points = format!(
            "SELECT {own}, {} AS {START}, CASE WHEN __dredge_delete THEN 1 END AS __dredge_deletion FROM {LATEST} \
             UNION ALL SELECT {}, o.{START}, NULL FROM {touched} k JOIN __dredge_history o ON {}",
            self.sequence(""),
            keys("o."),
            same("k", "o")
        );
        if deleted.are_any {
            let (keys, digest) = (keys("k."), deleted.digest("k."));
            points += &format!(
                " UNION ALL SELECT {keys}, d.__dredge_at, 1 FROM {touched} k JOIN {DELETED} d ON {digest} = d.__dredge_digest"
            );
        }
        let spans = format!(
            "SELECT *, lead({START}) OVER (PARTITION BY {own} ORDER BY {START}) AS {END} \
             FROM (SELECT {own}, {START}, count(__dredge_deletion) > 0 AS __dredge_delete FROM ({points}) p GROUP BY {own}, {START}) g"
        );
        let column = |field: &Field| {
            let is_key = self.keys.iter().any(|key| key.join(".").to_lowercase() == field.name.to_lowercase());
            format!(
                "{}.{}",
                if is_key || [START, END].contains(&field.name.as_str()) { "l" } else { "e" },
                quote(&field.name)
            )
        };
        format!(
            "MERGE INTO t t \
             USING (SELECT {}, l.__dredge_delete FROM ({spans}) l LEFT JOIN {LATEST} e ON {} AND l.{START} <=> {}) s \
             ON {} AND t.{START} <=> s.{START} \
             WHEN MATCHED AND s.__dredge_delete THEN DELETE \
             WHEN MATCHED AND NOT (t.{END} <=> s.{END}) THEN UPDATE SET {END} = s.{END} \
             WHEN NOT MATCHED AND NOT s.__dredge_delete THEN INSERT *",
            columns.iter().map(column).collect::<Vec<_>>().join(", "),
            same("l", "e"),
            self.sequence("e."),
            same("t", "s")
        )
    }

    /// Applies the events in `relation` to the table, and remembers the deletions among them.
    pub(super) fn plan(&self, planning: &mut Planning, relation: &str) -> Result<Plan> {
        let (table, planner) = (planning.table()?, &planning.planner);
        planner.bind_query(LATEST, plan_sql(planner, &self.latest(relation))?);
        let deleted = Deleted::read(planner, self, &table)?;
        let merge = match self.keeps_history {
            true => {
                planner.bind("__dredge_history", Provider::of_table(planner, &table));
                self.merge_history(&deleted, &table.definition.shape.schema.0)
            }
            false => self.merge_current(&deleted),
        };
        let planned =
            plan_merge(planning, &merge).and_then(|mut plan| deleted.update(planning, &mut plan).map(|()| plan));
        planned.map_err(|error| deleted.explained(&table, error))
    }
}

/// `dredge merge --sequence-by`, into a table that keeps the sequence.
pub struct Sequenced<'a> {
    pub sequence: Sequence<'a>,
    pub relation: &'a str,
}

impl Job for Sequenced<'_> {
    fn name(&self) -> &'static str {
        "MERGE"
    }

    fn plan(&self, planning: &mut Planning) -> Result<Plan> {
        self.sequence.plan(planning, self.relation)
    }
}
