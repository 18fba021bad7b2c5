//! Parquet's DELTA_BINARY_PACKED: the differences between neighbours, bit-packed in blocks.

use super::body::Body;
use super::hybrid::{pack, varint};
use super::wide::widely;

const BLOCK: usize = 128;
const MINIBLOCKS: usize = 4;

fn zigzag(number: i64, out: &mut Vec<u8>) {
    varint((number << 1 ^ number >> 63) as u64, out);
}

/// In a `narrow` column differences wrap at 32 bits, as its readers' sums do.
#[inline(always)]
fn step(from: i64, to: i64, narrow: bool) -> i64 {
    if narrow { i64::from((to - from) as i32) } else { to.wrapping_sub(from) }
}

/// The values of one page.
#[derive(Default)]
pub struct Deltas {
    count: usize,
    first: i64,
    previous: i64,
    /// Less than a block.
    waiting: Vec<i64>,
}

impl Deltas {
    pub fn write(&mut self, values: &[i64], narrow: bool, body: &mut Body) {
        let Some((&head, &last)) = values.first().zip(values.last()) else { return };
        match self.count {
            0 => self.first = head,
            _ => self.waiting.push(step(self.previous, head, narrow)),
        }
        let start = self.waiting.len();
        self.waiting.resize(start + values.len() - 1, 0);
        widely(|| {
            for ((into, from), to) in self.waiting[start..].iter_mut().zip(values).zip(&values[1..]) {
                *into = step(*from, *to, narrow);
            }
        });
        (self.count, self.previous) = (self.count + values.len(), last);
        let whole = self.waiting.len() / BLOCK * BLOCK;
        self.waiting[..whole].chunks_exact(BLOCK).for_each(|steps| widely(|| block(steps, &mut body.bytes)));
        self.waiting.drain(..whole);
    }

    pub fn finish(self, body: &mut Body) {
        let mut head = Vec::new();
        [BLOCK, MINIBLOCKS, self.count].into_iter().for_each(|number| varint(number as u64, &mut head));
        zigzag(self.first, &mut head);
        body.prepend(&head);
        if !self.waiting.is_empty() {
            block(&self.waiting, &mut body.bytes);
        }
    }
}

#[inline(always)]
fn block(steps: &[i64], out: &mut Vec<u8>) {
    let least = steps.iter().copied().fold(i64::MAX, i64::min);
    let mut rises = [0u64; BLOCK];
    rises.iter_mut().zip(steps).for_each(|(rise, step)| *rise = step.wrapping_sub(least) as u64);
    let miniblocks = rises.as_chunks::<{ BLOCK / MINIBLOCKS }>().0;
    let mut widths = [0u8; MINIBLOCKS];
    for (width, rises) in widths.iter_mut().zip(miniblocks) {
        *width = 64 - rises.iter().fold(0, |all, rise| all | rise).leading_zeros() as u8;
    }
    zigzag(least, out);
    out.extend(widths);
    // Those past the end have a width of zero, and so no bytes.
    for (rises, width) in miniblocks.iter().zip(widths) {
        pack(rises, width.into(), out);
    }
}
