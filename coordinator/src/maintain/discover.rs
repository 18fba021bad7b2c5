//! Finding the tables below a folder.

use dredge_common::storage::Location;
use dredge_common::{Error, Kind, Result};
use dredge_worker::{Resources, side_by_side};
use glob::Pattern;

/// Chooses tables by their paths below the root. A pattern that matches a folder matches all that is in it.
pub struct Choice {
    include: Vec<Pattern>,
    exclude: Vec<Pattern>,
}

fn any_matches(patterns: &[Pattern], path: &str) -> bool {
    let mut folders = path.match_indices('/').map(|(end, _)| &path[..end]).chain([path]);
    folders.any(|folder| patterns.iter().any(|pattern| pattern.matches(folder)))
}

impl Choice {
    pub fn new(include: &[String], exclude: &[String]) -> Result<Self> {
        let pattern = |text: &String| {
            Pattern::new(text.trim_matches('/'))
                .map_err(|error| Error::new(Kind::Request, format!("'{text}' is not a pattern: {}", error.msg)))
        };
        let patterns = |texts: &[String]| texts.iter().map(pattern).collect::<Result<_>>();
        Ok(Self { include: patterns(include)?, exclude: patterns(exclude)? })
    }
}

/// A table's partitions and random prefixes hold no other table, and there can be very many.
fn is_data_folder(name: &str) -> bool {
    name.contains('=') || name.len() <= 2
}

pub fn below(root: &Location, path: &str) -> Location {
    if path.is_empty() { root.clone() } else { root.join(path) }
}

/// The paths of the tables, in order, each with an error instead if its folder cannot be listed.
pub fn tables(
    root: &Location,
    choice: &Choice,
    resources: &Resources,
    threads: usize,
) -> Result<Vec<(String, Result<()>)>> {
    let (mut found, mut level) = (Vec::new(), vec![String::new()]);
    while !level.is_empty() {
        let listings =
            side_by_side(&level, threads, |path| resources.control.check().map(|()| below(root, path).folders()))?;
        for (path, names) in std::mem::take(&mut level).into_iter().zip(listings) {
            let names = match names {
                Ok(names) => names,
                Err(error) => {
                    found.push((path, Err(error)));
                    continue;
                }
            };
            let is_table = names.iter().any(|name| name == "_delta_log");
            let inner = names.iter().filter(|name| !(name.starts_with(['_', '.']) || is_table && is_data_folder(name)));
            let inner = inner.map(|name| if path.is_empty() { name.clone() } else { format!("{path}/{name}") });
            level.extend(inner.filter(|path| !any_matches(&choice.exclude, path)));
            if is_table && (choice.include.is_empty() || any_matches(&choice.include, &path)) {
                found.push((path, Ok(())));
            }
        }
    }
    found.sort_by(|a, b| a.0.cmp(&b.0));
    Ok(found)
}
