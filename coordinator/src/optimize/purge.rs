//! REORG TABLE … APPLY (PURGE): rewrites the files that still store deleted rows or dropped columns.

use super::expected_bytes;
use arrow::datatypes::{DataType, Fields};
use dredge_common::Result;
use dredge_common::schema::Matching;
use dredge_proto::{Add, Mapping, Task};
use dredge_worker::read::{DataFile, Prefetch, Table};
use dredge_worker::side_by_side;
use std::sync::Arc;

fn has_strays(stored: &Fields, known: &Fields, matching: Matching) -> bool {
    let partners: Vec<Option<usize>> = known.iter().map(|field| matching.partner(stored, 0, field)).collect();
    stored.iter().enumerate().any(|(position, field)| {
        let partner = partners.iter().position(|partner| *partner == Some(position));
        partner.is_none_or(|partner| holds_strays(field.data_type(), known[partner].data_type(), matching))
    })
}

fn holds_strays(stored: &DataType, known: &DataType, matching: Matching) -> bool {
    match (stored, known) {
        (DataType::Struct(stored), DataType::Struct(known)) => has_strays(stored, known, matching),
        (DataType::List(stored), DataType::List(known)) => {
            holds_strays(stored.data_type(), known.data_type(), matching)
        }
        (DataType::Map(stored, _), DataType::Map(known, _))
            if let (DataType::Struct(stored), DataType::Struct(known)) = (stored.data_type(), known.data_type()) =>
        {
            stored
                .iter()
                .zip(known)
                .any(|(stored, known)| holds_strays(stored.data_type(), known.data_type(), matching))
        }
        _ => false,
    }
}

/// Only a table with column mapping can drop a column, so only there must footers be read.
fn stores_dropped_columns(table: &Arc<Table>, add: &Arc<Add>) -> Result<bool> {
    let shape = &table.shape;
    if !shape.is_mapped() {
        return Ok(false);
    }
    let file = DataFile::open(table, add, Prefetch::Footer)?;
    // Spark leaves this column, all null, in the data files of a table with a change feed.
    let stored =
        file.metadata.schema().fields().iter().filter(|field| field.name() != "_change_type").cloned().collect();
    let matching = if shape.mapping == Mapping::Id { Matching::Id } else { Matching::Name };
    Ok(has_strays(&stored, shape.physical_schema(&shape.every_column()).fields(), matching))
}

/// The tasks for the files of one partition.
pub fn tasks(table: &Arc<Table>, files: &[Arc<Add>], target: u64) -> Result<Vec<Task>> {
    let is_stale = |add: &Arc<Add>| Ok(add.deleted_rows() > 0 || stores_dropped_columns(table, add)?);
    let verdicts = side_by_side(files, table.io_threads(), is_stale)?;
    let mut bins: Vec<(u64, Vec<Arc<Add>>)> = Vec::new();
    for (add, _) in files.iter().zip(verdicts).filter(|(_, is_stale)| *is_stale) {
        let weight = expected_bytes(add, 1.0);
        match bins.last_mut().filter(|(filled, _)| filled + weight <= target) {
            Some((filled, members)) => {
                *filled += weight;
                members.push(add.clone());
            }
            None => bins.push((weight, vec![add.clone()])),
        }
    }
    Ok(bins.into_iter().map(|(_, files)| Task::Compact { files, tag: "purged".into() }).collect())
}
