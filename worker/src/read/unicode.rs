//! From the bytes of a text file to UTF-8.

use dredge_common::fail;
use encoding_rs::{Decoder, DecoderResult, Encoding, UTF_8};
use std::io::{BufRead, BufReader, Cursor, Error, ErrorKind, Read, Result};

/// By any of its usual names, such as `windows-1252` or `shift_jis`.
pub fn encoding(name: &str) -> dredge_common::Result<&'static Encoding> {
    match Encoding::for_label_no_replacement(name.as_bytes()) {
        Some(encoding) => Ok(encoding),
        None => fail!(Request, "there is no encoding '{name}'; some are utf-8, utf-16le, windows-1252 and shift_jis"),
    }
}

/// Drops a byte order mark, and converts UTF-16 that has one.
pub fn as_utf8(bytes: impl Read + Send + 'static) -> Result<Box<dyn Read + Send>> {
    decoded(bytes, UTF_8)
}

/// A byte order mark overrules `assumed`. UTF-8 passes unchecked, so that its reader can name a bad line.
pub(super) fn decoded(
    mut bytes: impl Read + Send + 'static,
    assumed: &'static Encoding,
) -> Result<Box<dyn Read + Send>> {
    let mut head = Vec::new();
    bytes.by_ref().take(3).read_to_end(&mut head)?;
    let (encoding, mark) = Encoding::for_bom(&head).unwrap_or((assumed, 0));
    let rest = Cursor::new(head.split_off(mark)).chain(bytes);
    if encoding == UTF_8 {
        return Ok(Box::new(rest));
    }
    let decoder = Some(encoding.new_decoder_without_bom_handling());
    Ok(Box::new(Converted { bytes: BufReader::new(rest), decoder, text: Cursor::default() }))
}

struct Converted<R> {
    bytes: BufReader<R>,
    /// `None` after the end.
    decoder: Option<Decoder>,
    text: Cursor<String>,
}

impl<R: Read> Read for Converted<R> {
    fn read(&mut self, into: &mut [u8]) -> Result<usize> {
        while self.text.fill_buf()?.is_empty()
            && let Some(decoder) = &mut self.decoder
        {
            let (bytes, mut text) = (self.bytes.fill_buf()?, String::with_capacity(32 << 10));
            let is_end = bytes.is_empty();
            let (result, read) = decoder.decode_to_string_without_replacement(bytes, &mut text, is_end);
            if let DecoderResult::Malformed(..) = result {
                return Err(Error::new(ErrorKind::InvalidData, format!("it is not {}", decoder.encoding().name())));
            }
            self.bytes.consume(read);
            self.text = Cursor::new(text);
            self.decoder.take_if(|_| is_end);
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
