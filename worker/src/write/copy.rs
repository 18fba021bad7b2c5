//! Copies another table's files byte for byte, with their deletion vectors.

use super::Target;
use dredge_common::deletion::{self, VectorFile};
use dredge_common::stats::FILE_MARK;
use dredge_common::storage::encode_path;
use dredge_common::{Result, fail};
use dredge_proto::Add;
use std::io::Write;
use std::sync::Arc;

/// Takes the place of [`FILE_MARK`] in the name of a copy of another writer's file, since that mark
/// vouches for the statistics.
pub const COPY_MARK: &str = "part-copy-";
const PIECE_BYTES: u64 = 16 << 20;

/// `files` have absolute paths.
pub fn copy(target: &Target, files: &[Arc<Add>]) -> Result<()> {
    let (root, resources) = (&target.table.root, &target.table.resources);
    let piece = PIECE_BYTES.min(resources.buffer_bytes() as u64);
    let mut vectors = VectorFile::default();
    for add in files {
        let source = resources.stores.logged(root, &add.path)?;
        // Some writers log a wrong size.
        let Some(size) = source.stat()?.map(|file| file.size) else { fail!(Missing, "the file {source} is missing") };
        let mark = if add.path.contains(FILE_MARK) { FILE_MARK } else { COPY_MARK };
        let path = target.marked_path(&add.partition_values, mark);
        let mut upload = root.join(&path).upload()?;
        for start in (0..size).step_by(piece as usize) {
            resources.control.check()?;
            let bytes = source.read_range(start..size.min(start + piece))?;
            upload.write_all(&bytes)?;
            resources.control.advance(bytes.len() as u64);
        }
        upload.finish()?;
        let deletion_vector = match &add.deletion_vector {
            Some(vector) => Some(vectors.push(&deletion::read(vector, root, &resources.stores)?)?.into()),
            None => None,
        };
        let mut outcome = target.outcome();
        outcome.added.push(Add { path: encode_path(&path), size, deletion_vector, ..Add::clone(add) });
        outcome.bytes_written += size;
        outcome.bytes_copied += size;
        target.table.count_read(size);
    }
    if let Some((name, bytes)) = vectors.finish() {
        target.outcome().written.push(name.clone());
        root.join(&name).put(bytes.into())?;
    }
    Ok(())
}
