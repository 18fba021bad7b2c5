//! Z-order: spreads the rows of some files over tiles, so that each new file covers a small box in
//! the space of the key columns.
//!
//! A sample of the keys gives the tiles; the keys give each row's tile; then one column at a time is
//! decoded, dealt out and encoded. Rows are never held whole, or sorted: memory holds the encoded
//! output and four bytes a row. Within a tile rows keep their order, and with it their compression.

mod keys;
mod tiles;

use crate::read::{DataFile, Group, Prefetch, Rows};
use crate::write::{Chunks, ColumnEncoder, FileWriter, GROUP_ROWS, Target};
use crate::{heaviest_first, side_by_side};
use arrow::array::UInt32Array;
use dredge_common::Result;
use dredge_proto::{Add, ColumnPath, NullableMap};
use keys::Keys;
use rayon::prelude::*;
use std::sync::Arc;
use tiles::Tiling;

/// The physical paths of the columns that a file is clustered by, as JSON.
pub const BY_TAG: &str = "dredge.zorder.by";
/// Shared by the files that were clustered together.
pub const CUBE_TAG: &str = "dredge.zorder.cube";

const BLOCK_ROWS: usize = 128 << 10;
const GROUP_BYTES: u64 = 128 << 20;

/// One row group of one input file.
type Source<'a> = (&'a Arc<DataFile>, usize);

/// How one batch of live rows is dealt out.
struct Deal {
    /// The rows, ordered by tile.
    order: UInt32Array,
    /// Each tile that gets rows, with how many.
    shares: Vec<(usize, usize)>,
}

pub fn run(target: &Target, files: &[Arc<Add>], by: &[ColumnPath], mut outputs: usize) -> Result<()> {
    let table = &target.table;
    let prefetch = if table.root.is_remote() { Prefetch::Whole } else { Prefetch::Footer };
    let opened = side_by_side(files, table.io_threads(), |add| DataFile::open(table, add, prefetch))?;
    let sources: Vec<Source> =
        opened.iter().flat_map(|file| (0..file.group_count()).map(move |index| (file, index))).collect();
    let rows: u64 = opened.iter().map(|file| file.rows() - file.deleted.len()).sum();
    let size = target.output.target_size;
    let mut tiled = encode_tiles(target, &sources, by, rows, outputs)?;
    // Reordering can change how well rows compress. Nothing is written yet, so a bad miss can be mended.
    let bytes: u64 = tiled.iter().flatten().flatten().map(Chunks::bytes).sum();
    let fitting = (bytes.div_ceil(size) as usize).clamp(1, rows.max(1) as usize);
    if fitting * 4 > outputs * 5 || outputs * 4 > fitting * 5 + 4 {
        outputs = fitting;
        drop(tiled);
        tiled = encode_tiles(target, &sources, by, rows, outputs)?;
    }
    let tags: NullableMap = [(BY_TAG, serde_json::to_string(by)?), (CUBE_TAG, uuid::Uuid::new_v4().to_string())]
        .map(|(name, value)| (name.to_string(), Some(value)))
        .into();
    let write = |groups: Vec<Vec<Chunks>>| {
        let mut file = FileWriter::create(target, &files[0].partition_values)?;
        groups.into_iter().try_for_each(|columns| file.append(columns))?;
        file.finish(Some(tags.clone()))
    };
    side_by_side(tiled.into_iter().filter(|groups| !groups.is_empty()), table.io_threads().max(4), write).map(drop)
}

/// The chunks of every output, by file, row group and column.
fn encode_tiles(
    target: &Target,
    sources: &[Source],
    by: &[ColumnPath],
    rows: u64,
    outputs: usize,
) -> Result<Vec<Vec<Vec<Chunks>>>> {
    let stored = &target.table.shape.stored;
    let stored_bytes =
        |columns: &[usize]| sources.iter().map(|(file, index)| file.stored_bytes(*index, columns)).sum::<u64>();
    // A file's row groups are tiles too, so that readers also skip within it.
    let groups_in_all = rows.div_ceil(GROUP_ROWS as u64).max(stored_bytes(stored).div_ceil(GROUP_BYTES));
    let groups_per_file = (groups_in_all as usize).div_ceil(outputs).max(1);
    let tiles = outputs * groups_per_file;
    let (mut keys, sample) =
        Keys::sampled(&target.table.shape, sources, by, (tiles * 1024).clamp(1 << 14, 1 << 20) as f64 / rows as f64)?;
    let tiling = Tiling::new(&sample, outputs, groups_per_file);
    keys.narrow_to(&tiling);
    let first_rows = sources.iter().scan(0, |next, (file, index)| {
        let rows = file.positions(*index);
        Some(std::mem::replace(next, *next + rows.end - rows.start))
    });
    let numbered: Vec<(&Source, u64)> = sources.iter().zip(first_rows).collect();
    let deals: Vec<Vec<Deal>> = numbered
        .par_iter()
        .map(|(source, first)| deal(source, *first, &keys, &tiling, tiles))
        .collect::<Result<_>>()?;

    let encode = |&column: &usize| encode_column(target, column, sources, &deals, tiles);
    let mut columns = heaviest_first(stored, |column| stored_bytes(&[**column]), encode)?;
    let mut group = |tile: usize| columns.iter_mut().map(|chunks| chunks[tile].take()).collect::<Option<Vec<Chunks>>>();
    Ok((0..outputs)
        .map(|file| (file * groups_per_file..(file + 1) * groups_per_file).filter_map(&mut group).collect())
        .collect())
}

fn deal((file, index): &Source, first_row: u64, keys: &Keys, tiling: &Tiling, tiles: usize) -> Result<Vec<Deal>> {
    let group = Group::fetch(file, *index, &keys.columns())?;
    let mut next_row = first_row;
    let deal = |ranks: Result<Vec<Vec<u64>>>| {
        let tile_of = tiling.route(&ranks?, next_row);
        next_row += tile_of.len() as u64;
        let mut counts = vec![0; tiles];
        tile_of.iter().for_each(|tile| counts[*tile as usize] += 1);
        let mut next: Vec<usize> =
            counts.iter().scan(0, |start, count| Some(std::mem::replace(start, *start + count))).collect();
        let mut order = vec![0; tile_of.len()];
        for (row, tile) in tile_of.iter().enumerate() {
            order[next[*tile as usize]] = row as u32;
            next[*tile as usize] += 1;
        }
        Ok(Deal {
            order: order.into(),
            shares: counts.into_iter().enumerate().filter(|(_, count)| *count > 0).collect(),
        })
    };
    keys.ranks(&group, group.batch_rows(BLOCK_ROWS))?.map(deal).collect()
}

/// One column's chunks for each tile; `None` where a tile has no rows.
fn encode_column(
    target: &Target,
    column: usize,
    sources: &[Source],
    deals: &[Vec<Deal>],
    tiles: usize,
) -> Result<Vec<Option<Chunks>>> {
    let mut encoders: Vec<Option<ColumnEncoder>> = (0..tiles).map(|_| None).collect();
    for ((file, index), deals) in sources.iter().zip(deals) {
        let group = Group::fetch(file, *index, &[column])?;
        for (array, deal) in group.decode(column, Rows::Live, group.batch_rows(BLOCK_ROWS))?.zip(deals) {
            let dealt = arrow::compute::take(&array?, &deal.order, None)?;
            let mut start = 0;
            for &(tile, count) in &deal.shares {
                encoders[tile]
                    .get_or_insert_with(|| ColumnEncoder::new(target, column))
                    .write(&dealt.slice(start, count))?;
                start += count;
            }
        }
        target.table.resources.control.advance(file.stored_bytes(*index, &[column]));
    }
    encoders.into_iter().map(|encoder| encoder.map(ColumnEncoder::finish).transpose()).collect()
}
