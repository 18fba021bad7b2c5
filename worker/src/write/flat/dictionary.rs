//! The distinct strings of one column chunk.

use foldhash::HashMap;

const RECENT: usize = 256;

pub struct Dictionary {
    /// The dictionary page: each string after its length.
    pub page: Vec<u8>,
    ids: HashMap<Box<[u8]>, u32>,
    /// Arrow's 16-byte views of recent strings. Within one array equal views are equal strings, and rows
    /// that were read from a dictionary share their views, so most rows need no look at their text.
    recent: Box<[(u128, u32); RECENT]>,
}

/// No view has a length of 2^32 - 1.
const NO_VIEW: (u128, u32) = (u128::MAX, 0);

impl Dictionary {
    pub fn new() -> Self {
        Self { page: Vec::new(), ids: HashMap::default(), recent: Box::new([NO_VIEW; RECENT]) }
    }

    pub fn entries(&self) -> usize {
        self.ids.len()
    }

    /// Views point into their own array's buffers.
    pub fn forget_views(&mut self) {
        self.recent.fill(NO_VIEW);
    }

    #[inline]
    fn slot(view: u128) -> usize {
        ((view as u64 ^ ((view >> 64) as u64).rotate_left(17)).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as usize
    }

    /// Fills in the ids of the first views, as far as they are recent ones, and returns how many were.
    #[inline]
    pub fn recall(&self, views: &[u128], ids: &mut [u32]) -> usize {
        let is_new = |(view, id): (&u128, &mut u32)| {
            let known;
            (known, *id) = self.recent[Self::slot(*view)];
            known != *view
        };
        views.iter().zip(ids).position(is_new).unwrap_or(views.len())
    }

    pub fn id(&mut self, view: u128, text: &[u8]) -> u32 {
        let id = self.intern(text);
        self.recent[Self::slot(view)] = (view, id);
        id
    }

    fn intern(&mut self, text: &[u8]) -> u32 {
        if let Some(id) = self.ids.get(text) {
            return *id;
        }
        self.page.extend((text.len() as u32).to_le_bytes());
        self.page.extend(text);
        let id = self.ids.len() as u32;
        self.ids.insert(text.into(), id);
        id
    }
}
