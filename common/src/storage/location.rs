//! Addresses, and the stores behind them.

use super::{Entry, Memory, Put, Storage, Upload, cloud::Cloud, local::Local};
use crate::{Error, Kind, Result, fail};
use bytes::Bytes;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use std::collections::HashMap;
use std::path::{Component, Path, PathBuf};
use std::sync::{Arc, Mutex};

const ESCAPED: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'_').remove(b'.').remove(b'=').remove(b'~');

/// A relative path as the log spells it.
pub fn encode_path(path: &str) -> String {
    utf8_percent_encode(path, ESCAPED).to_string()
}

pub fn decode_path(path: &str) -> String {
    percent_decode_str(path).decode_utf8_lossy().into_owned()
}

/// The stores in use, one for each bucket or container.
pub struct Stores {
    open: Arc<Mutex<HashMap<String, Arc<dyn Storage>>>>,
    /// If there are any, nothing outside these can be located.
    allowed: Vec<String>,
    /// What relative paths start from.
    working_dir: PathBuf,
}

impl Default for Stores {
    fn default() -> Self {
        let stores = Self { open: Arc::default(), allowed: Vec::new(), working_dir: PathBuf::new() };
        stores.mount("", Arc::new(Local));
        stores.mount(Self::SCRATCH, Arc::new(Memory::default()));
        stores
    }
}

impl Stores {
    /// This process's memory, for data that passes from planning to a task.
    pub const SCRATCH: &str = "memory://scratch";

    /// Serves the addresses that start with `base`, such as `s3://bucket`, from `store`.
    pub fn mount(&self, base: &str, store: Arc<dyn Storage>) {
        self.stores().insert(base.into(), store);
    }

    /// The same stores, as one job of a cluster sees them. `allowed` holds [`Location::resolved`] addresses.
    pub fn confined(&self, allowed: &[String], working_dir: Option<&Path>) -> Self {
        Self {
            open: self.open.clone(),
            allowed: allowed.to_vec(),
            working_dir: working_dir.unwrap_or(&self.working_dir).into(),
        }
    }

    /// The same stores, with relative paths starting from another folder.
    pub fn starting_from(&self, folder: &Path) -> Self {
        self.confined(&self.allowed, Some(&self.working_dir.join(folder)))
    }

    /// The same address, for use from any folder. A URL stays as it is.
    pub fn absolute(&self, address: &str) -> Result<String> {
        if split_scheme(address).is_some() { Ok(address.into()) } else { Ok(self.local(address)?.to_string()) }
    }

    fn checked(&self, location: Location) -> Result<Location> {
        if self.allowed.is_empty() || &*location.base == Self::SCRATCH {
            return Ok(location);
        }
        let address = location.resolved();
        let holds = |folder: &String| {
            address
                .strip_prefix(folder.trim_end_matches('/'))
                .is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
        };
        if !self.allowed.iter().any(holds) || address.split('/').any(|part| part == "..") {
            fail!(Request, "{location} is outside the paths that this cluster allows (--allow-path)");
        }
        Ok(location)
    }

    fn stores(&self) -> std::sync::MutexGuard<'_, HashMap<String, Arc<dyn Storage>>> {
        self.open.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
    }

    /// Reads a path or a URL. Only `file:` URLs are percent-decoded.
    pub fn locate(&self, address: &str) -> Result<Location> {
        if address.is_empty() {
            fail!(Request, "a path is empty");
        }
        match split_scheme(address) {
            None => self.local(address),
            Some(("file", rest)) => self.local(&decode_path(file_url_path(rest))),
            Some((scheme, rest)) => self.remote(scheme, rest.trim_start_matches('/')),
        }
        .and_then(|location| self.checked(location))
    }

    /// Finds a file that the log of the table at `root` names.
    pub fn logged(&self, root: &Location, path: &str) -> Result<Location> {
        match split_scheme(path) {
            Some(("file", _)) => self.locate(path),
            Some(_) => self.locate(&decode_path(path)),
            None if path.starts_with('/') => self.checked(root.top().join(decode_path(path).trim_start_matches('/'))),
            None => self.checked(root.join(&decode_path(path))),
        }
    }

    fn local(&self, path: &str) -> Result<Location> {
        let absolute = std::path::absolute(self.working_dir.join(path))
            .map_err(|error| Error::new(Kind::Request, format!("{path}: {error}")))?;
        let key = without_dots(&absolute).to_string_lossy().into_owned();
        Ok(Location { store: self.store("")?, base: "".into(), key })
    }

    fn remote(&self, scheme: &str, rest: &str) -> Result<Location> {
        let (authority, key) = rest.split_once('/').unwrap_or((rest, ""));
        if (authority.contains('@') && !scheme.starts_with("abfs")) || authority.contains(':') || rest.contains("sig=")
        {
            fail!(Request, "a {scheme}: URL may not hold credentials or a port; use the cloud's usual variables");
        }
        let base = format!("{}://{authority}", if scheme == "s3a" { "s3" } else { scheme });
        let key = key.split('/').filter(|part| !part.is_empty()).collect::<Vec<_>>().join("/");
        Ok(Location { store: self.store(&base)?, base: base.into(), key })
    }

    fn store(&self, base: &str) -> Result<Arc<dyn Storage>> {
        let mut stores = self.stores();
        if let Some(store) = stores.get(base) {
            return Ok(store.clone());
        }
        let store: Arc<dyn Storage> = Arc::new(Cloud::connect(base)?);
        stores.insert(base.into(), store.clone());
        Ok(store)
    }
}

fn split_scheme(address: &str) -> Option<(&str, &str)> {
    let (scheme, rest) = address.split_once(':')?;
    let named = !scheme.is_empty() && scheme.chars().all(|c| c.is_ascii_alphanumeric());
    (named && (rest.starts_with('/') || scheme == "file")).then_some((scheme, rest))
}

fn file_url_path(rest: &str) -> &str {
    rest.strip_prefix("//localhost").or_else(|| rest.strip_prefix("//")).unwrap_or(rest)
}

fn without_dots(path: &Path) -> PathBuf {
    let mut plain = PathBuf::new();
    for part in path.components() {
        match part {
            Component::ParentDir => {
                // The parent of a symbolic link is the parent of its target.
                plain = plain.canonicalize().unwrap_or(plain);
                plain.pop();
            }
            part => plain.push(part),
        }
    }
    plain
}

/// A file or a folder in a store. It displays as an address that [`Stores::locate`] reads back.
#[derive(Clone)]
pub struct Location {
    store: Arc<dyn Storage>,
    base: Arc<str>,
    key: String,
}

impl Location {
    pub fn join(&self, relative: &str) -> Self {
        Self { store: self.store.clone(), base: self.base.clone(), key: self.key_of(relative) }
    }

    fn key_of(&self, relative: &str) -> String {
        let separator = if self.key.is_empty() || self.key.ends_with('/') { "" } else { "/" };
        format!("{}{separator}{relative}", self.key)
    }

    fn top(&self) -> Self {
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
        let path = Path::new(&self.key);
        let real = path
            .ancestors()
            .filter(|_| self.base.is_empty())
            .find_map(|start| Some(start.canonicalize().ok()?.join(path.strip_prefix(start).ok()?)));
        real.map_or_else(|| self.to_string(), |real| real.display().to_string())
    }

    pub fn is_remote(&self) -> bool {
        self.store.is_remote()
    }

    pub fn is_s3(&self) -> bool {
        self.base.starts_with("s3:")
    }

    pub fn read(&self) -> Result<Bytes> {
        self.store.read(&self.key)
    }

    pub fn read_if_present(&self) -> Result<Option<Bytes>> {
        match self.read() {
            Err(error) if error.kind == Kind::Missing => Ok(None),
            other => other.map(Some),
        }
    }

    /// Reads files of this folder.
    pub fn read_each(&self, names: &[impl AsRef<str>]) -> Result<Vec<Bytes>> {
        self.store.read_each(&names.iter().map(|name| self.key_of(name.as_ref())).collect::<Vec<_>>())
    }

    pub fn read_ranges(&self, ranges: &[std::ops::Range<u64>]) -> Result<Vec<Bytes>> {
        self.store.read_ranges(&self.key, ranges)
    }

    pub fn read_range(&self, range: std::ops::Range<u64>) -> Result<Bytes> {
        Ok(self.read_ranges(&[range])?.pop().unwrap_or_default())
    }

    pub fn stat(&self) -> Result<Option<Entry>> {
        self.store.stat(&self.key)
    }

    pub fn list(&self, after: &str) -> Result<Vec<Entry>> {
        self.store.list(&self.key, after)
    }

    pub fn folders(&self) -> Result<Vec<String>> {
        self.store.folders(&self.key)
    }

    pub fn put(&self, bytes: Bytes) -> Result<()> {
        self.store.put(&self.key, bytes)
    }

    /// Creates the file unless it exists, and returns whether it now holds `bytes`, which must be
    /// unique to the caller. An ambiguous answer is settled by reading the file back; if that
    /// settles nothing either, the error's kind is [`Kind::CommitUnknown`].
    pub fn create(&self, bytes: Bytes) -> Result<bool> {
        const ATTEMPTS: u32 = 5;
        let mut doubt = None;
        for attempt in 0..ATTEMPTS {
            match self.store.put_if_absent(&self.key, bytes.clone()) {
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
        self.store.upload(&self.key)
    }

    /// Deletes files below this folder, and the folders below it that this leaves empty.
    pub fn delete(&self, names: &[impl AsRef<str>]) -> Result<()> {
        self.store.delete(&names.iter().map(|name| self.key_of(name.as_ref())).collect::<Vec<_>>())?;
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
        self.store.check_put_if_absent(&self.key)
    }
}

impl std::fmt::Display for Location {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &*self.base {
            "" => f.write_str(&self.key),
            base => write!(f, "{base}/{}", self.key),
        }
    }
}

impl std::fmt::Debug for Location {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_one_local_path_agree() {
        let stores = Stores::default();
        for address in ["/no/a b", "/no/a b/", "file:///no/a%20b", "file:/no/a b", "/no/x/../a b"] {
            assert_eq!(stores.locate(address).unwrap().to_string(), "/no/a b");
        }
    }

    #[test]
    fn logged_paths_are_decoded_once() {
        let stores = Stores::default();
        let root = stores.locate("/t").unwrap();
        assert_eq!(stores.logged(&root, &encode_path("p=a%20b +/f")).unwrap().to_string(), "/t/p=a%20b +/f");
        assert_eq!(stores.logged(&root, "file:/other/a%20b").unwrap().to_string(), "/other/a b");
    }

    #[test]
    fn confinement_holds_against_dots_links_and_longer_names() {
        let folder = std::env::temp_dir().join(format!("dredge-{}", uuid::Uuid::new_v4()));
        std::fs::create_dir_all(folder.join("lake")).unwrap();
        std::os::unix::fs::symlink(&folder, folder.join("lake/up")).unwrap();
        let lake = Stores::default().locate(folder.join("lake").to_str().unwrap()).unwrap();
        let stores = Stores::default().confined(&[lake.resolved()], Some(&folder));
        assert!(stores.locate("lake/new/t").is_ok());
        assert!(["lake2", "lake/../x", "lake/up/x"].iter().all(|path| stores.locate(path).is_err()));
        assert!(["../x", "new/../../x", "/x", "file:/x"].iter().all(|path| stores.logged(&lake, path).is_err()));
        std::fs::remove_dir_all(folder).unwrap();
    }

    #[test]
    fn credentials_in_a_url_are_refused_without_an_echo() {
        let error = Stores::default().locate("s3://key:hunter2@bucket/t").unwrap_err();
        assert_eq!(error.kind, Kind::Request);
        assert!(!error.message.contains("hunter2"));
    }
}
