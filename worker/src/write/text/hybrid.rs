//! Parquet's mix of run lengths and bit packing, for dictionary indexes and definition levels.

/// Values are packed eight at a time.
const GROUP: usize = 8;
/// The longest packed run that other writers make.
const MOST_GROUPS: usize = 63;
const SHORTEST_RUN: usize = 16;

fn varint(mut number: usize, out: &mut Vec<u8>) {
    while number >= 0x80 {
        out.push(number as u8 | 0x80);
        number >>= 7;
    }
    out.push(number as u8);
}

pub fn run(value: u32, length: usize, width: u32, out: &mut Vec<u8>) {
    varint(length << 1, out);
    out.extend(&value.to_le_bytes()[..width.div_ceil(8) as usize]);
}

fn pack(values: &[u32], width: u32, out: &mut Vec<u8>) {
    for values in values.chunks(GROUP * MOST_GROUPS) {
        let groups = values.len().div_ceil(GROUP);
        varint(groups << 1 | 1, out);
        let end = out.len() + groups * width as usize;
        let (mut bits, mut filled) = (0u64, 0);
        for value in values {
            bits |= u64::from(*value) << filled;
            filled += width;
            if filled >= 32 {
                out.extend((bits as u32).to_le_bytes());
                (bits, filled) = (bits >> 32, filled - 32);
            }
        }
        out.extend(bits.to_le_bytes());
        out.resize(end, 0);
    }
}

pub fn encode(values: &[u32], width: u32, out: &mut Vec<u8>) {
    // Only the last packed run may end in padding, so a repeat is looked for at the start of a group.
    let (mut unpacked, mut at) = (0, 0);
    while let Some(ahead) = values.get(at..at + SHORTEST_RUN) {
        if ahead.iter().fold(0, |differs, value| differs | (value ^ ahead[0])) != 0 {
            at += GROUP;
            continue;
        }
        let length = values[at..].iter().take_while(|value| **value == ahead[0]).count();
        pack(&values[unpacked..at], width, out);
        run(ahead[0], length, width, out);
        at += length;
        unpacked = at;
    }
    pack(&values[unpacked..], width, out);
}
