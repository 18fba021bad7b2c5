//! The log's maps of text: partition values, tags and table properties.

use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, btree_map};
use std::sync::{Arc, LazyLock};

type Entries = BTreeMap<String, Option<String>>;

/// A null is kept, because a `remove` must repeat its `add`. Clones share their entries until one is
/// changed: a map takes over 500 bytes, and a million files may have only a few thousand different ones.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct NullableMap(Arc<Entries>);

impl NullableMap {
    pub fn new() -> Self {
        static EMPTY: LazyLock<Arc<Entries>> = LazyLock::new(Arc::default);
        Self(EMPTY.clone())
    }
}

impl Default for NullableMap {
    fn default() -> Self {
        Self::new()
    }
}

impl std::ops::Deref for NullableMap {
    type Target = Entries;

    fn deref(&self) -> &Entries {
        &self.0
    }
}

impl std::ops::DerefMut for NullableMap {
    fn deref_mut(&mut self) -> &mut Entries {
        Arc::make_mut(&mut self.0)
    }
}

impl FromIterator<(String, Option<String>)> for NullableMap {
    fn from_iter<I: IntoIterator<Item = (String, Option<String>)>>(entries: I) -> Self {
        Self(Arc::new(entries.into_iter().collect()))
    }
}

impl<const N: usize> From<[(String, Option<String>); N]> for NullableMap {
    fn from(entries: [(String, Option<String>); N]) -> Self {
        entries.into_iter().collect()
    }
}

impl IntoIterator for NullableMap {
    type Item = (String, Option<String>);
    type IntoIter = btree_map::IntoIter<String, Option<String>>;

    fn into_iter(self) -> Self::IntoIter {
        Arc::unwrap_or_clone(self.0).into_iter()
    }
}

impl<'a> IntoIterator for &'a NullableMap {
    type Item = (&'a String, &'a Option<String>);
    type IntoIter = btree_map::Iter<'a, String, Option<String>>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.iter()
    }
}
