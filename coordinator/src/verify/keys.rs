//! `dredge verify --key`: the keys whose rows differ, and how.

use super::Comparison;
use crate::Session;
use arrow::array::{ArrayRef, AsArray, RecordBatch, StringArray};
use arrow::compute::concat_batches;
use arrow::datatypes::Int64Type;
use arrow::util::display::{ArrayFormatter, FormatOptions};
use dredge_common::{Result, fingerprint};
use std::collections::HashMap;
use std::sync::Arc;

const KINDS: [&str; 3] = ["missing", "extra", "changed"];

/// Of each column of a row, its hash and its text.
type Cells = Vec<(u64, String)>;

/// For each row of a batch from [`Comparison::totals`], its place in [`KINDS`].
fn kinds(batch: &RecordBatch) -> impl Iterator<Item = usize> {
    let counts = |back: usize| batch.column(batch.num_columns() - back).as_primitive::<Int64Type>().values().iter();
    counts(2).zip(counts(1)).map(|counts| match counts {
        (_, 0) => 0,
        (0, _) => 1,
        _ => 2,
    })
}

impl Comparison {
    /// One row of a side for each of these keys, by the key's hash.
    fn rows_of(&self, session: &mut Session, side: usize, keys: &[u64]) -> Result<HashMap<u64, Cells>> {
        let mut found = HashMap::new();
        if keys.is_empty() {
            return Ok(found);
        }
        let key = format!("dredge_fingerprint({})", self.labels().join(", "));
        let wanted =
            keys.iter().map(|key| format!("CAST('{}' AS BIGINT)", key.cast_signed())).collect::<Vec<_>>().join(", ");
        let query = format!(
            "SELECT {key} AS __dredge_key, {} FROM {} WHERE {key} IN ({wanted})",
            self.all_columns(),
            self.sides[side].relation
        );
        let (_, batches) = session.query(&query)?;
        for batch in batches {
            let batch = batch?;
            for (row, key) in batch.column(0).as_primitive::<Int64Type>().values().iter().enumerate() {
                let cell = |column: &ArrayRef| {
                    let text = ArrayFormatter::try_new(column, &FormatOptions::new().with_null("NULL"))?
                        .value(row)
                        .to_string();
                    Ok((fingerprint::of_rows(&[column.slice(row, 1)], 1)?[0], text))
                };
                if let std::collections::hash_map::Entry::Vacant(place) = found.entry(key.cast_unsigned()) {
                    place.insert(batch.columns()[1..].iter().map(cell).collect::<Result<_>>()?);
                }
            }
        }
        Ok(found)
    }

    /// The columns that changed, or all the values of a row that only one side has.
    fn detail(&self, a: Option<&Cells>, b: Option<&Cells>) -> String {
        let cell = |position: usize| {
            let name = &self.columns[position][0].name;
            match (a.map(|cells| &cells[position]), b.map(|cells| &cells[position])) {
                (Some(a), Some(b)) => (a.0 != b.0).then(|| format!("{name}: {} → {}", a.1, b.1)),
                (a, b) => {
                    a.or(b).filter(|_| !self.groups.contains(&position)).map(|(_, text)| format!("{name}: {text}"))
                }
            }
        };
        (0..self.columns.len()).filter_map(cell).collect::<Vec<_>>().join(", ")
    }

    /// A row for each of the first `limit` keys that differ, and their counts if there are any.
    pub(super) fn by_key(&self, session: &mut Session, limit: usize) -> Result<(RecordBatch, Option<String>)> {
        let groups = self.group_list();
        let query = format!(
            "SELECT {groups}rows_a, rows_b FROM ({}) AS totals WHERE rows_a <> rows_b OR hash_a <> hash_b ORDER BY {groups}rows_a",
            self.totals()
        );
        let (schema, batches) = session.query(&query)?;
        let (mut counts, mut shown, mut room) = ([0; KINDS.len()], Vec::new(), limit);
        for batch in batches {
            let batch = batch?;
            kinds(&batch).for_each(|kind| counts[kind] += 1);
            let rows = batch.num_rows().min(room);
            shown.extend((rows > 0).then(|| batch.slice(0, rows)));
            room -= rows;
        }
        let shown = concat_batches(&schema, &shown)?;
        let (labels, sizes) = shown.columns().split_at(self.groups.len());
        let keys = fingerprint::of_rows(labels, shown.num_rows())?;
        let (a, b) = (self.rows_of(session, 0, &keys)?, self.rows_of(session, 1, &keys)?);
        let is_repeated = |row: usize| sizes.iter().any(|size| size.as_primitive::<Int64Type>().value(row) > 1);
        let details = keys.iter().enumerate().map(|(row, key)| match is_repeated(row) {
            true => "the key is not unique".into(),
            false => self.detail(a.get(key), b.get(key)),
        });
        let names =
            self.groups.iter().map(|&position| self.columns[position][0].name.as_str()).chain(["rows_a", "rows_b"]);
        let columns = [(
            "difference",
            Arc::new(StringArray::from_iter_values(kinds(&shown).map(|kind| KINDS[kind]).collect::<Vec<_>>()))
                as ArrayRef,
        )]
        .into_iter()
        .chain(names.zip(shown.columns().iter().cloned()))
        .chain([("detail", Arc::new(StringArray::from_iter_values(details)) as ArrayRef)]);
        let verdict =
            counts.iter().zip(KINDS).map(|(count, kind)| format!("{count} {kind}")).collect::<Vec<_>>().join(", ");
        Ok((RecordBatch::try_from_iter(columns)?, counts.iter().any(|count| *count > 0).then_some(verdict)))
    }
}
