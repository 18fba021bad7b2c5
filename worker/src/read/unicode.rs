//! Byte order marks, and UTF-16.

use std::io::{BufRead, BufReader, Cursor, Error, ErrorKind, Read, Result};

/// Drops a byte order mark, and converts UTF-16 that has one.
pub fn as_utf8(mut bytes: impl Read + Send + 'static) -> Result<Box<dyn Read + Send>> {
    let mut head = Vec::new();
    bytes.by_ref().take(3).read_to_end(&mut head)?;
    let (mark, unit): (usize, Option<Unit>) = match head[..] {
        [0xef, 0xbb, 0xbf] => (3, None),
        [0xff, 0xfe, ..] => (2, Some(u16::from_le_bytes)),
        [0xfe, 0xff, ..] => (2, Some(u16::from_be_bytes)),
        _ => (0, None),
    };
    let rest = Cursor::new(head.split_off(mark)).chain(bytes);
    Ok(match unit {
        Some(unit) => Box::new(Utf16 { bytes: BufReader::new(rest), unit, text: Cursor::default() }),
        None => Box::new(rest),
    })
}

type Unit = fn([u8; 2]) -> u16;

struct Utf16<R> {
    bytes: BufReader<R>,
    unit: Unit,
    text: Cursor<String>,
}

impl<R: Read> Read for Utf16<R> {
    fn read(&mut self, into: &mut [u8]) -> Result<usize> {
        if self.text.fill_buf()?.is_empty() {
            let mut units = Vec::new();
            // A step never ends between the two halves of a surrogate pair.
            while !self.bytes.fill_buf()?.is_empty()
                && (units.len() < 4096 || matches!(units.last(), Some(0xd800..0xdc00)))
            {
                let mut pair = [0; 2];
                self.bytes.read_exact(&mut pair)?;
                units.push((self.unit)(pair));
            }
            self.text =
                Cursor::new(String::from_utf16(&units).map_err(|error| Error::new(ErrorKind::InvalidData, error))?);
        }
        self.text.read(into)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_marked_encoding_gives_the_same_text() {
        let text = format!("a{}", "🌊".repeat(5000));
        let marked = format!("\u{feff}{text}");
        let wide = |bytes: fn(u16) -> [u8; 2]| marked.encode_utf16().flat_map(bytes).collect::<Vec<u8>>();
        for bytes in
            [text.clone().into_bytes(), marked.clone().into_bytes(), wide(u16::to_le_bytes), wide(u16::to_be_bytes)]
        {
            assert_eq!(std::io::read_to_string(as_utf8(Cursor::new(bytes)).unwrap()).unwrap(), text);
        }
    }
}
