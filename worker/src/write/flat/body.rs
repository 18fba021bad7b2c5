//! A page's bytes before compression, with room to put its levels and counts in front.
//!
//! Moving the values by a few bytes instead would be slow: AMD's Zen 3 copies at a fifth of its usual speed
//! between addresses that are only just apart within their pages.

const ROOM: usize = 32;

pub struct Body {
    start: usize,
    /// Values are appended to it.
    pub bytes: Vec<u8>,
}

impl Default for Body {
    fn default() -> Self {
        Self { start: ROOM, bytes: vec![0; ROOM] }
    }
}

impl Body {
    pub fn page(&self) -> &[u8] {
        &self.bytes[self.start..]
    }

    pub fn prepend(&mut self, head: &[u8]) {
        let start = self.start.saturating_sub(head.len());
        self.bytes.splice(start..self.start, head.iter().copied());
        self.start = start;
    }

    pub fn clear(&mut self) {
        self.bytes.resize(ROOM, 0);
        self.start = ROOM;
    }
}
