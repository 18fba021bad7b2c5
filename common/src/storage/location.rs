//! A place in a store, and what can be done there.

use super::confined::{self, Allowed};
use super::{Entry, Put, Storage, Upload};
use crate::{Kind, Result, fail};
use bytes::Bytes;
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use std::sync::Arc;

/// An absolute path as the log spells it. This escapes exactly what Java's `URI` does: Spark compares paths as
/// text, and its VACUUM deletes a file that the log spells in any other way.
pub fn encode_url(url: &str) -> String {
    let mut logged = String::with_capacity(url.len());
    for c in url.chars() {
        let is_other = !(c.is_ascii() || c.is_control() || c.is_whitespace());
        match c.is_ascii_alphanumeric() || is_other || "/-_.~=:@!$&'()*+,;".contains(c) {
            true => logged.push(c),
            false => logged.extend(utf8_percent_encode(c.encode_utf8(&mut [0; 4]), NON_ALPHANUMERIC)),
        }
    }
    logged
}

/// A relative path as the log spells it: like an absolute one, but with no colon that could end a scheme.
pub fn encode_path(path: &str) -> String {
    let logged = encode_url(path);
    if !logged.contains(':') {
        return logged;
    }
    let (first, rest) = logged.split_at(logged.find('/').unwrap_or(logged.len()));
    format!("{}{}", first.replace(':', "%3A"), rest.replace(":/", "%3A/"))
}

pub fn decode_path(path: &str) -> String {
    percent_decode_str(path).decode_utf8_lossy().into_owned()
}

/// A file or a folder in a store. It displays as an address that [`super::Stores::locate`] reads back.
#[derive(Clone)]
pub struct Location {
    pub(super) store: Arc<dyn Storage>,
    pub(super) base: Arc<str>,
    pub(super) key: String,
    pub(super) allowed: Allowed,
}

impl Location {
    pub fn join(&self, relative: &str) -> Self {
        Self {
            store: self.store.clone(),
            base: self.base.clone(),
            key: self.key_of(relative),
            allowed: self.allowed.clone(),
        }
    }

    /// The store, if this place may be reached.
    fn store(&self) -> Result<&dyn Storage> {
        self.allowed.check(&self.base, &self.key).map(|()| &*self.store)
    }

    fn keys_of(&self, names: &[impl AsRef<str>]) -> Vec<String> {
        names.iter().map(|name| self.key_of(name.as_ref())).collect()
    }

    fn key_of(&self, relative: &str) -> String {
        let separator = if self.key.is_empty() || self.key.ends_with('/') { "" } else { "/" };
        format!("{}{separator}{relative}", self.key)
    }

    pub(super) fn top(&self) -> Self {
        Self { key: if self.base.is_empty() { "/".into() } else { String::new() }, ..self.clone() }
    }

    /// The enclosing folder, and the name within it.
    pub fn split(&self) -> (Self, &str) {
        match self.key.rsplit_once('/') {
            Some((folder, name)) if !folder.is_empty() => (Self { key: folder.into(), ..self.clone() }, name),
            _ => (self.top(), self.key.trim_start_matches('/')),
        }
    }

    /// The address, with the symbolic links of a local path followed as far as it exists.
    pub fn resolved(&self) -> String {
        confined::resolved(&self.base, &self.key)
    }

    pub fn is_remote(&self) -> bool {
        self.store.is_remote()
    }

    pub fn is_s3(&self) -> bool {
        self.base.starts_with("s3:")
    }

    pub fn read(&self) -> Result<Bytes> {
        self.store()?.read(&self.key)
    }

    pub fn read_if_present(&self) -> Result<Option<Bytes>> {
        match self.read() {
            Err(error) if error.kind == Kind::Missing => Ok(None),
            other => other.map(Some),
        }
    }

    /// Reads files of this folder.
    pub fn read_each(&self, names: &[impl AsRef<str>]) -> Result<Vec<Bytes>> {
        let keys = self.keys_of(names);
        keys.iter().try_for_each(|key| self.allowed.check(&self.base, key))?;
        self.store.read_each(&keys)
    }

    pub fn read_ranges(&self, ranges: &[std::ops::Range<u64>]) -> Result<Vec<Bytes>> {
        self.store()?.read_ranges(&self.key, ranges)
    }

    pub fn read_range(&self, range: std::ops::Range<u64>) -> Result<Bytes> {
        Ok(self.read_ranges(&[range])?.pop().unwrap_or_default())
    }

    pub fn stat(&self) -> Result<Option<Entry>> {
        self.store()?.stat(&self.key)
    }

    pub fn list(&self, after: &str) -> Result<Vec<Entry>> {
        self.store()?.list(&self.key, after)
    }

    pub fn folders(&self) -> Result<Vec<String>> {
        self.store()?.folders(&self.key)
    }

    pub fn put(&self, bytes: Bytes) -> Result<()> {
        self.store()?.put(&self.key, bytes)
    }

    /// Creates the file unless it exists, and returns whether it now holds `bytes`, which must be
    /// unique to the caller. An ambiguous answer is settled by reading the file back; if that
    /// settles nothing either, the error's kind is [`Kind::CommitUnknown`].
    pub fn create(&self, bytes: Bytes) -> Result<bool> {
        const ATTEMPTS: u32 = 5;
        let mut doubt = None;
        for attempt in 0..ATTEMPTS {
            match self.store()?.put_if_absent(&self.key, bytes.clone()) {
                Ok(Put::Created) => return Ok(true),
                Ok(Put::Taken) => {}
                Ok(Put::Unknown(error)) => doubt = Some(error),
                Err(error) if doubt.is_none() => return Err(error),
                Err(_) => {}
            }
            match self.read_if_present() {
                Ok(Some(stored)) => return Ok(stored == bytes),
                // S3 answers 409 to concurrent puts of one key, and may keep none of them.
                Ok(None) => {}
                Err(error) => doubt = Some(error),
            }
            if self.is_remote() {
                std::thread::sleep(std::time::Duration::from_millis(50 << attempt));
            }
        }
        match doubt {
            Some(cause) => fail!(CommitUnknown, "{cause}"),
            None => fail!(Storage, "the store keeps refusing to create {self}, though it does not exist"),
        }
    }

    pub fn upload(&self) -> Result<Box<dyn Upload>> {
        self.store()?.upload(&self.key)
    }

    /// Deletes files below this folder, and the folders below it that this leaves empty.
    pub fn delete(&self, names: &[impl AsRef<str>]) -> Result<()> {
        let keys = self.keys_of(names);
        // Deleting a link leaves its target alone, so only the folder that holds it matters.
        keys.iter().try_for_each(|key| self.allowed.check(&self.base, key.rsplit_once('/').map_or("", |key| key.0)))?;
        self.store.delete(&keys)?;
        let folders =
            names.iter().flat_map(|name| name.as_ref().rmatch_indices('/').map(|(end, _)| &name.as_ref()[..end]));
        for folder in folders.collect::<std::collections::BTreeSet<_>>().into_iter().rev() {
            self.store.remove_empty_folder(&self.key_of(folder));
        }
        Ok(())
    }

    pub fn remove_if_empty(&self) {
        self.store.remove_empty_folder(&self.key);
    }

    pub fn check_put_if_absent(&self) -> Result<()> {
        self.store()?.check_put_if_absent(&self.key)
    }
}

impl std::fmt::Display for Location {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&confined::address(&self.base, &self.key))
    }
}

impl std::fmt::Debug for Location {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Display::fmt(self, f)
    }
}
