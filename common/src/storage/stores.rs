//! Reads addresses, and keeps the stores behind them.

use super::location::{Location, decode_path};
use super::{Memory, Storage, cloud::Cloud, confined::Allowed, local::Local};
use crate::{Error, Kind, Result, fail};
use std::collections::HashMap;
use std::path::{Component, Path, PathBuf};
use std::sync::{Arc, Mutex};

/// The stores in use, one for each bucket or container.
pub struct Stores {
    open: Arc<Mutex<HashMap<String, Arc<dyn Storage>>>>,
    allowed: Allowed,
    /// What relative paths start from.
    working_dir: PathBuf,
}

impl Default for Stores {
    fn default() -> Self {
        let stores = Self { open: Arc::default(), allowed: Allowed::default(), working_dir: PathBuf::new() };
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
            allowed: Allowed::new(allowed),
            working_dir: working_dir.unwrap_or(&self.working_dir).into(),
        }
    }

    /// The same stores, with relative paths starting from another folder.
    pub fn starting_from(&self, folder: &Path) -> Self {
        Self { open: self.open.clone(), allowed: self.allowed.clone(), working_dir: self.working_dir.join(folder) }
    }

    /// The same address, for use from any folder. A URL stays as it is.
    pub fn absolute(&self, address: &str) -> Result<String> {
        if split_scheme(address).is_some() { Ok(address.into()) } else { self.local(address) }
    }

    /// The check comes first, so that no client is made for a bucket that is not allowed.
    fn at(&self, base: &str, key: String) -> Result<Location> {
        self.allowed.check(base, &key)?;
        Ok(Location { store: self.store(base)?, base: base.into(), key, allowed: self.allowed.clone() })
    }

    fn checked(&self, location: Location) -> Result<Location> {
        self.allowed.check(&location.base, &location.key).map(|()| location)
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
            None => self.at("", self.local(address)?),
            Some(("file", rest)) => self.at("", self.local(&decode_path(file_url_path(rest)))?),
            Some((scheme, rest)) => self.remote(scheme, rest.trim_start_matches('/')),
        }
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

    fn local(&self, path: &str) -> Result<String> {
        let absolute = std::path::absolute(self.working_dir.join(path))
            .map_err(|error| Error::new(Kind::Request, format!("{path}: {error}")))?;
        Ok(without_dots(&absolute).to_string_lossy().into_owned())
    }

    fn remote(&self, scheme: &str, rest: &str) -> Result<Location> {
        let (authority, key) = rest.split_once('/').unwrap_or((rest, ""));
        if (authority.contains('@') && !scheme.starts_with("abfs")) || authority.contains(':') || rest.contains("sig=")
        {
            fail!(Request, "a {scheme}: URL may not hold credentials or a port; use the cloud's usual variables");
        }
        let base = format!("{}://{authority}", if scheme == "s3a" { "s3" } else { scheme });
        let key = key.split('/').filter(|part| !part.is_empty()).collect::<Vec<_>>().join("/");
        self.at(&base, key)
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::storage::encode_path;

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
    fn paths_are_logged_as_java_spells_them() {
        assert_eq!(encode_path("p=é+,()&!@$;'*/a b#?%[\u{a0}"), "p=é+,()&!@$;'*/a%20b%23%3F%25%5B%C2%A0");
        assert_eq!(encode_path("file:a/b:/c:d"), "file%3Aa/b%3A/c:d");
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
        let outside = stores.locate("lake").unwrap().join("up");
        assert!(outside.list("").is_err() && outside.join("x").put("x".into()).is_err());
        assert!(stores.locate("lake").unwrap().delete(&["up/x"]).is_err());
        std::fs::remove_dir_all(folder).unwrap();
    }

    #[test]
    fn credentials_in_a_url_are_refused_without_an_echo() {
        let error = Stores::default().locate("s3://key:hunter2@bucket/t").unwrap_err();
        assert_eq!(error.kind, Kind::Request);
        assert!(!error.message.contains("hunter2"));
    }
}
