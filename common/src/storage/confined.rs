//! `--allow-path`. Every call to a store is checked, however its address was made.

use super::Stores;
use crate::{Result, fail};
use std::path::Path;
use std::sync::Arc;

/// Resolved addresses. If there are any, nothing outside them can be reached.
#[derive(Clone, Default)]
pub struct Allowed(Option<Arc<Vec<String>>>);

pub fn address(base: &str, key: &str) -> String {
    if base.is_empty() { key.into() } else { format!("{base}/{key}") }
}

/// The address, with the symbolic links of a local path followed as far as it exists.
pub fn resolved(base: &str, key: &str) -> String {
    let path = Path::new(key);
    let real = path
        .ancestors()
        .filter(|_| base.is_empty())
        .find_map(|start| Some(start.canonicalize().ok()?.join(path.strip_prefix(start).ok()?)));
    real.map_or_else(|| address(base, key), |real| real.display().to_string())
}

impl Allowed {
    pub fn new(folders: &[String]) -> Self {
        Self((!folders.is_empty()).then(|| Arc::new(folders.to_vec())))
    }

    pub fn check(&self, base: &str, key: &str) -> Result<()> {
        let Some(folders) = self.0.as_ref().filter(|_| base != Stores::SCRATCH) else { return Ok(()) };
        let real = resolved(base, key);
        let holds = |folder: &String| {
            real.strip_prefix(folder.trim_end_matches('/')).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
        };
        if !folders.iter().any(holds) || real.split('/').any(|part| part == "..") {
            fail!(Request, "{} is outside the paths that this cluster allows (--allow-path)", address(base, key));
        }
        Ok(())
    }
}
