//! A table's files: which of those in its folder are its own, and whether those that it names are there.

use dredge_common::storage::{Entry, Location, decode_path};
use dredge_common::{Result, deletion, fail};
use dredge_proto::{Add, Version};
use dredge_worker::{Resources, side_by_side};
use std::collections::BTreeSet;
use std::sync::Arc;

pub fn bytes(files: &[Arc<Add>]) -> u64 {
    files.iter().map(|add| add.size).sum()
}

pub fn io_threads(resources: &Resources, root: &Location) -> usize {
    if root.is_remote() { 32 } else { resources.threads }
}

/// Where below the table a path of the log leads, if it plainly says.
pub fn relative(logged: &str) -> Option<String> {
    let has_scheme = logged.starts_with("file:") || logged.contains(":/");
    Some(decode_path(logged)).filter(|path| !has_scheme && !path.split('/').any(|part| ["", ".", ".."].contains(&part)))
}

/// The folders that lead to a file, from the outermost.
pub fn folders_of(name: &str) -> impl Iterator<Item = &str> {
    name.match_indices('/').map(move |(end, _)| &name[..end])
}

/// Folders within a table, relative to it.
#[derive(Default)]
pub struct Folders(pub BTreeSet<String>);

impl Folders {
    /// Those that are tables themselves, or are being made into one.
    pub fn tables(files: &[Entry]) -> Self {
        let folder = |file: &Entry| {
            ["/_delta_log/", "/_dredge/"]
                .iter()
                .find_map(|mark| file.name.split_once(mark))
                .map(|(folder, _)| folder.into())
        };
        Self(files.iter().filter_map(folder).collect())
    }

    /// The outermost ones that are symbolic links. What a listing reached through them lies elsewhere, or
    /// has another name too.
    pub fn links(root: &Location, files: &[Entry]) -> Self {
        let mut links = Self::default();
        for folder in files.iter().flat_map(|file| folders_of(&file.name)).collect::<BTreeSet<_>>() {
            if !links.holds(folder) && is_link(&root.join(folder)) {
                links.0.insert(folder.into());
            }
        }
        links
    }

    pub fn holds(&self, name: &str) -> bool {
        folders_of(name).any(|folder| self.0.contains(folder))
    }
}

pub fn is_link(location: &Location) -> bool {
    let address = location.to_string();
    address.starts_with('/') && std::path::Path::new(&address).is_symlink()
}

/// The address with its symbolic links followed, and no slash at its end.
pub fn real(location: &Location) -> String {
    location.resolved().trim_end_matches('/').into()
}

/// As Hadoop spells it: a URL with a scheme, and not encoded.
pub fn url(file: &Location) -> String {
    let address = file.to_string();
    if address.starts_with('/') { format!("file:{address}") } else { address }
}

/// Fails if a data file or a deletion vector of some version is gone.
pub fn check_present(resources: &Resources, root: &Location, version: Version, files: &[Arc<Add>]) -> Result<()> {
    let mut paths: BTreeSet<String> = files.iter().map(|add| add.path.clone()).collect();
    for vector in files.iter().filter_map(|add| add.deletion_vector.as_ref()) {
        paths.extend(deletion::path(vector)?);
    }
    let missing = side_by_side(paths, io_threads(resources, root), |path| {
        resources.control.check()?;
        let file = resources.stores.logged(root, &path)?;
        Ok(file.stat()?.is_none().then_some(file))
    })?;
    let missing: Vec<Location> = missing.into_iter().flatten().collect();
    match missing.first() {
        None => Ok(()),
        Some(first) => fail!(
            Request,
            "version {version} of {root} can no longer be read, since its files were vacuumed: {} missing, among \
             them {first}. Choose a later version",
            missing.len()
        ),
    }
}
