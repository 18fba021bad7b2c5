//! `dredge verify`: whether two tables or sets of files hold the same rows.
//!
//! One query counts the rows of each group on both sides and sums their hashes, so the order of rows
//! does not matter, duplicates do, and the work spills or runs on a cluster as any query's does.

mod keys;
mod side;

use crate::sql::{parse_column_list, quote};
use crate::{Outcome, Session};
use arrow::array::{AsArray, RecordBatch};
use arrow::compute::concat_batches;
use dredge_common::schema::{Field, Schema, Type, find};
use dredge_common::settings::suggestion;
use dredge_common::{Result, fail};
use dredge_proto::api;
use side::Side;

const DEFAULT_LIMIT: u32 = 100;

struct Comparison {
    sides: [Side; 2],
    /// As each side has them, in the order of the first.
    columns: Vec<[Field; 2]>,
    /// Positions of the columns that rows are grouped by.
    groups: Vec<usize>,
}

fn is_number(kind: &Type) -> bool {
    matches!(
        kind,
        Type::Byte | Type::Short | Type::Integer | Type::Long | Type::Float | Type::Double | Type::Decimal(..)
    )
}

/// Pairs columns by name.
fn paired(request: &api::Verify, [a, b]: [Schema; 2]) -> Result<Vec<[Field; 2]>> {
    let only = |name: &str, own: &Schema, other: &Schema| {
        let names: Vec<&str> =
            own.0.iter().map(|field| field.name.as_str()).filter(|name| find(&other.0, name).is_none()).collect();
        (!names.is_empty()).then(|| format!("only {name} has {}", names.join(", ")))
    };
    let unpaired: Vec<String> = [only(&request.a, &a, &b), only(&request.b, &b, &a)].into_iter().flatten().collect();
    if !unpaired.is_empty() {
        fail!(Different, "the columns differ: {}", unpaired.join("; "));
    }
    Ok(a.0.iter().filter_map(|field| Some([field.clone(), b.0[find(&b.0, &field.name)?].clone()])).collect())
}

impl Comparison {
    fn new(session: &mut Session, request: &api::Verify) -> Result<Self> {
        let sides = [Side::find(session, &request.a)?, Side::find(session, &request.b)?];
        // Text is read as the types of the other side.
        if let Some(typed) = sides.iter().find(|side| !side.is_text) {
            session.text_types = typed.schema(session)?;
        }
        let columns = paired(request, [sides[0].schema(session)?, sides[1].schema(session)?])?;
        for [a, b] in columns.iter().filter(|[a, b]| a.kind.to_string() != b.kind.to_string()) {
            session.warn(format!("`{}` is {} in {} and {} in {}", a.name, a.kind, request.a, b.kind, request.b));
        }
        let names = match request.key.as_ref().or(request.by.as_ref()) {
            Some(names) => parse_column_list(names)?.iter().map(|path| path.join(".")).collect(),
            None => sides
                .iter()
                .map(|side| side.partition_columns.clone())
                .find(|names| !names.is_empty())
                .unwrap_or_default(),
        };
        let known: Vec<Field> = columns.iter().map(|[a, _]| a.clone()).collect();
        let position = |name: &String| match find(&known, name) {
            Some(position) => Ok(position),
            None => fail!(
                Request,
                "there is no column `{name}`.{}",
                suggestion(name, known.iter().map(|field| field.name.as_str()))
            ),
        };
        let groups: Vec<usize> = names.iter().map(position).collect::<Result<_>>()?;
        if request.key.is_some() && groups.is_empty() {
            fail!(Request, "--key takes one or more columns");
        }
        Ok(Self { sides, columns, groups })
    }

    fn all_columns(&self) -> String {
        self.columns.iter().map(|[a, _]| quote(&a.name)).collect::<Vec<_>>().join(", ")
    }

    /// The grouping columns, in a form that both sides share.
    fn labels(&self) -> Vec<String> {
        let label = |&position: &usize| match &self.columns[position] {
            [a, b] if (a.kind == b.kind && !a.kind.is_nested()) || (is_number(&a.kind) && is_number(&b.kind)) => {
                quote(&a.name)
            }
            [a, _] => format!("CAST({} AS STRING)", quote(&a.name)),
        };
        self.groups.iter().map(label).collect()
    }

    /// `g0, g1, `: the grouping columns within [`Self::totals`], ready to have more follow.
    fn group_list(&self) -> String {
        (0..self.groups.len()).map(|index| format!("g{index}, ")).collect()
    }

    /// For each group: its labels, `rows_a`, `rows_b`, `hash_a` and `hash_b`.
    fn totals(&self) -> String {
        let labels: String =
            self.labels().iter().enumerate().map(|(index, label)| format!("{label} AS g{index}, ")).collect();
        let rows = |side: usize| {
            let hash = format!("CAST(dredge_fingerprint({}) AS DECIMAL(20, 0))", self.all_columns());
            format!("SELECT {labels}{} AS is_a, {hash} AS h FROM {}", side == 0, self.sides[side].relation)
        };
        let groups = self.group_list();
        let grouping = groups.strip_suffix(", ").map(|groups| format!(" GROUP BY {groups}")).unwrap_or_default();
        format!(
            "SELECT {groups}count(CASE WHEN is_a THEN 1 END) AS rows_a, count(CASE WHEN NOT is_a THEN 1 END) AS rows_b, \
             coalesce(sum(CASE WHEN is_a THEN h END), 0) AS hash_a, coalesce(sum(CASE WHEN NOT is_a THEN h END), 0) AS hash_b \
             FROM ({} UNION ALL {}) AS both_sides{grouping}",
            rows(0),
            rows(1)
        )
    }

    /// A row for each group, and what differs if anything does.
    fn by_group(&self, session: &mut Session) -> Result<(RecordBatch, Option<String>)> {
        let name =
            |(index, &position): (usize, &usize)| format!("g{index} AS {}, ", quote(&self.columns[position][0].name));
        let names: String = self.groups.iter().enumerate().map(name).collect();
        let order: String =
            (1..=self.groups.len().max(1)).map(|position| position.to_string()).collect::<Vec<_>>().join(", ");
        let query = format!(
            "SELECT {names}rows_a, rows_b, CAST(hash_a AS STRING) AS hash_a, CAST(hash_b AS STRING) AS hash_b, \
             rows_a = rows_b AND hash_a = hash_b AS equal FROM ({}) AS totals ORDER BY {order}",
            self.totals()
        );
        let (schema, batches) = session.query(&query)?;
        let report = concat_batches(&schema, &batches.collect::<Result<Vec<_>>>()?)?;
        let differing = report.num_rows() - report.column(report.num_columns() - 1).as_boolean().true_count();
        let verdict = format!("{differing} of {} groups are not equal, and --key shows the rows", report.num_rows());
        Ok((report, (differing > 0).then_some(verdict)))
    }
}

pub fn run(
    session: &mut Session,
    request: &api::Verify,
    mut take: impl FnMut(Outcome, bool) -> Result<()>,
) -> Result<()> {
    if request.key.is_some() && request.by.is_some() {
        fail!(Request, "give --key or --by, not both");
    }
    let comparison = Comparison::new(session, request)?;
    let (report, verdict) = match request.key {
        Some(_) => comparison.by_key(session, request.limit.unwrap_or(DEFAULT_LIMIT) as usize)?,
        None => comparison.by_group(session)?,
    };
    take(report.into(), true)?;
    match verdict {
        Some(verdict) => fail!(Different, "{} and {} differ: {verdict}", request.a, request.b),
        None => Ok(()),
    }
}
