//! Bit packing, and Parquet's mix of it with run lengths for dictionary indexes and definition levels.

use super::wide::widely;

/// Values are packed eight at a time, which takes as many bytes as each has bits.
const GROUP: usize = 8;
/// The longest packed run that other writers make.
const MOST_GROUPS: usize = 63;
const SHORTEST_RUN: usize = 16;

pub fn varint(mut number: u64, out: &mut Vec<u8>) {
    while number >= 0x80 {
        out.push(number as u8 | 0x80);
        number >>= 7;
    }
    out.push(number as u8);
}

pub fn run(value: u64, length: usize, width: u32, out: &mut Vec<u8>) {
    varint((length as u64) << 1, out);
    out.extend(&value.to_le_bytes()[..width.div_ceil(8) as usize]);
}

/// Appends `width` bits of each value, which has no more. Zeros fill the last group.
#[inline(always)]
pub fn pack<T: Copy + Default + Into<u64>>(values: &[T], width: u32, out: &mut Vec<u8>) {
    let (start, step) = (out.len(), width as usize);
    let end = start + values.len().div_ceil(GROUP) * step;
    // Whole words are stored, and the next overwrites what was too much.
    out.resize(end + 16, 0);
    if width <= 16 {
        let (groups, rest) = values.as_chunks::<GROUP>();
        let mut last = [T::default(); GROUP];
        last[..rest.len()].copy_from_slice(rest);
        let mut store = |index: usize, group: &[T; GROUP]| {
            let half = |half: &[T]| half.iter().rfold(0u64, |bits, value| bits << width | (*value).into());
            let bits = u128::from(half(&group[..4])) | u128::from(half(&group[4..])) << (4 * width);
            out[start + index * step..][..16].copy_from_slice(&bits.to_le_bytes());
        };
        for (index, group) in groups.iter().enumerate() {
            store(index, group);
        }
        store(groups.len(), &last);
    } else if width <= 56 {
        let (mut bits, mut filled, mut at) = (0u64, 0, start);
        for value in values {
            bits |= (*value).into() << filled;
            filled += width;
            out[at..at + 8].copy_from_slice(&bits.to_le_bytes());
            (at, bits, filled) = (at + filled as usize / 8, bits >> (filled & !7), filled & 7);
        }
    } else {
        for (index, value) in values.iter().enumerate() {
            let at = start + index * step / 8;
            let bits = u128::from(out[at]) | u128::from((*value).into()) << (index * step % 8);
            out[at..at + 16].copy_from_slice(&bits.to_le_bytes());
        }
    }
    out.truncate(end);
}

fn packed_runs<T: Copy + Default + Into<u64>>(values: &[T], width: u32, out: &mut Vec<u8>) {
    for values in values.chunks(GROUP * MOST_GROUPS) {
        varint((values.len().div_ceil(GROUP) << 1 | 1) as u64, out);
        widely(|| pack(values, width, out));
    }
}

pub fn encode<T: Copy + Default + Eq + Into<u64>>(values: &[T], width: u32, out: &mut Vec<u8>) {
    // Only the last packed run may end in padding, so a repeat is looked for at the start of a group.
    let (mut unpacked, mut at) = (0, 0);
    while let Some(ahead) = values[at..].first_chunk::<SHORTEST_RUN>() {
        if ahead.iter().fold(false, |differs, value| differs | (*value != ahead[0])) {
            at += GROUP;
            continue;
        }
        let length = values[at..].iter().take_while(|value| **value == ahead[0]).count();
        packed_runs(&values[unpacked..at], width, out);
        run(ahead[0].into(), length, width, out);
        at += length;
        unpacked = at;
    }
    packed_runs(&values[unpacked..], width, out);
}

/// The values of a page that refers to a dictionary of so many entries.
pub fn encode_ids<T: Copy + Default + Eq + Into<u64>>(ids: &[T], entries: usize, out: &mut Vec<u8>) {
    let width = entries.max(2).next_power_of_two().ilog2();
    out.push(width as u8);
    encode(ids, width, out);
}
