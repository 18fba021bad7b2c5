//! The state that a log's actions leave behind, in memory that suits a million files.

use crate::storage::decode_path;
use dredge_proto::{Action, Add, DeletionVector, DomainMetadata, Metadata, NullableMap, Protocol, Remove, Txn};
use foldhash::{HashMap, HashSet};
use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;
use twox_hash::XxHash3_128;

/// A logical file, as a digest of its decoded path and its deletion vector.
type FileKey = u128;

fn key(path: &str, vector: &Option<Box<DeletionVector>>) -> FileKey {
    let mut name = if path.contains('%') { Cow::Owned(decode_path(path)) } else { Cow::Borrowed(path) };
    if let Some(rest) = name.strip_prefix("file:") {
        name = format!("/{}", rest.trim_start_matches('/')).into();
    }
    if let Some(vector) = vector {
        name = format!("{name}\0{}", vector.unique_id()).into();
    }
    XxHash3_128::oneshot(name.as_bytes())
}

#[derive(Default)]
pub struct Replay {
    pub protocol: Option<Protocol>,
    pub metadata: Option<Metadata>,
    pub txns: BTreeMap<String, Txn>,
    pub domains: BTreeMap<String, DomainMetadata>,
    files: HashMap<FileKey, Arc<Add>>,
    tombstones: HashMap<FileKey, Remove>,
    /// Partition values and tags, each held once.
    maps: HashSet<NullableMap>,
}

impl Replay {
    fn share(&mut self, map: &mut NullableMap) {
        match self.maps.get(map) {
            Some(known) => map.clone_from(known),
            None => _ = self.maps.insert(map.clone()),
        }
    }

    pub fn apply(&mut self, action: Action) {
        if action.protocol.is_some() {
            self.protocol = action.protocol;
        }
        if let Some(metadata) = action.meta_data {
            self.metadata = Some(*metadata);
        }
        if let Some(txn) = action.txn {
            self.txns.insert(txn.app_id.clone(), txn);
        }
        if let Some(domain) = action.domain_metadata {
            match domain.removed {
                true => self.domains.remove(&domain.domain),
                false => self.domains.insert(domain.domain.clone(), domain),
            };
        }
        if let Some(mut add) = action.add {
            let Add { partition_values, tags, .. } = Arc::make_mut(&mut add);
            [partition_values].into_iter().chain(tags).for_each(|map| self.share(map));
            let key = key(&add.path, &add.deletion_vector);
            self.tombstones.remove(&key);
            self.files.insert(key, add);
        }
        if let Some(mut remove) = action.remove {
            remove.partition_values.iter_mut().for_each(|map| self.share(map));
            let key = key(&remove.path, &remove.deletion_vector);
            self.files.remove(&key);
            self.tombstones.insert(key, Remove { stats: None, ..*remove });
        }
    }

    /// The live files, oldest first, and the tombstones.
    pub fn take_files(&mut self) -> (Vec<Arc<Add>>, Vec<Remove>) {
        // With the time beside each pointer, most comparisons follow none.
        let mut files: Vec<_> =
            std::mem::take(&mut self.files).into_values().map(|add| (add.modification_time, add)).collect();
        files.sort_unstable_by(|a, b| a.0.cmp(&b.0).then_with(|| a.1.path.cmp(&b.1.path)));
        (files.into_iter().map(|(_, add)| add).collect(), std::mem::take(&mut self.tombstones).into_values().collect())
    }
}
