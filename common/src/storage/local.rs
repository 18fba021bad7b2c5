//! The local file system. Whatever is reported as written has been fsynced, with its folders.

use super::{Entry, Put, Storage, Upload};
use crate::{Error, Kind, Result};
use bytes::Bytes;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Seek, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::thread::JoinHandle;

pub struct Local;

fn failure(verb: &str, path: impl AsRef<Path>) -> impl Fn(io::Error) -> Error {
    move |error| {
        let path = path.as_ref().display();
        match error.kind() {
            ErrorKind::NotFound if verb == "read" => Error::new(Kind::Missing, format!("the file {path} is missing")),
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => Error::new(
                Kind::Storage,
                format!("cannot write {path}: the disk is full; free some space and run again"),
            ),
            _ => Error::new(Kind::Storage, format!("cannot {verb} {path}: {error}")),
        }
    }
}

fn is_absent(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
}

fn entry(name: String, metadata: &fs::Metadata) -> Entry {
    let since_epoch = metadata.modified().ok().and_then(|time| time.duration_since(std::time::UNIX_EPOCH).ok());
    Entry { name, size: metadata.len(), modified: since_epoch.map_or(0, |time| time.as_millis() as i64) }
}

fn sync_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), |folder| File::open(folder)?.sync_all())
}

fn create_parents(path: &Path) -> io::Result<()> {
    let Some(folder) = path.parent().filter(|folder| !folder.is_dir()) else { return Ok(()) };
    create_parents(folder)?;
    match fs::create_dir(folder) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
        _ => sync_parent(folder),
    }
}

fn walk(folder: &Path, prefix: &str, after: &str, found: &mut Vec<Entry>) -> io::Result<()> {
    let children = match fs::read_dir(folder) {
        Err(error) if is_absent(&error) => return Ok(()),
        children => children?,
    };
    for child in children {
        let child = child?;
        let name = format!("{prefix}{}", child.file_name().to_string_lossy());
        if child.file_type().is_ok_and(|kind| kind.is_file()) && name.as_str() <= after {
            continue;
        }
        match fs::metadata(child.path()) {
            Ok(metadata) if metadata.is_dir() => walk(&child.path(), &format!("{name}/"), after, found)?,
            Ok(metadata) if name.as_str() > after => found.push(entry(name, &metadata)),
            Err(error) if !is_absent(&error) => return Err(error),
            _ => {}
        }
    }
    Ok(())
}

/// Removes its file when dropped, unless it was finished.
struct NewFile {
    file: File,
    path: PathBuf,
    finished: bool,
    unflushed: usize,
    syncing: Option<JoinHandle<io::Result<()>>>,
}

impl NewFile {
    fn create(path: PathBuf) -> io::Result<Self> {
        // Another job's clean-up may remove an empty folder between the two steps.
        let mut attempts = (0..8).map(|_| create_parents(&path).and_then(|()| File::create_new(&path)));
        let file = attempts.find(|result| !matches!(result, Err(error) if error.kind() == ErrorKind::NotFound));
        Ok(Self {
            file: file.unwrap_or(Err(ErrorKind::NotFound.into()))?,
            path,
            finished: false,
            unflushed: 0,
            syncing: None,
        })
    }

    /// A hidden, durable file beside `path`.
    fn staged(path: &Path, bytes: &[u8]) -> io::Result<Self> {
        let mut staged = Self::create(path.with_file_name(format!(".{}.tmp", uuid::Uuid::new_v4())))?;
        staged.file.write_all(bytes)?;
        staged.file.sync_data()?;
        Ok(staged)
    }

    /// Has the disk work while we do, so that the final fsync has little left to wait for. Starting the writeback
    /// is not enough for a virtual disk, which keeps it all in its cache.
    fn start_sync(&mut self) -> io::Result<()> {
        if self.syncing.as_ref().is_none_or(JoinHandle::is_finished) {
            self.end_sync()?;
            let file = self.file.try_clone()?;
            (self.unflushed, self.syncing) = (0, Some(std::thread::Builder::new().spawn(move || file.sync_data())?));
        }
        Ok(())
    }

    /// The kernel reports a failed write only once, so this result must not be lost.
    fn end_sync(&mut self) -> io::Result<()> {
        self.syncing.take().map_or(Ok(()), |thread| thread.join().map_err(|_| io::Error::other("fsync crashed"))?)
    }
}

impl Write for NewFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.file.write(bytes).map_err(failure("write", &self.path))?;
        self.unflushed += written;
        if self.unflushed >= 4 << 20 {
            self.start_sync().map_err(failure("write", &self.path))?;
        }
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Upload for NewFile {
    fn finish(mut self: Box<Self>) -> Result<()> {
        let synced = self.file.sync_data().and(self.end_sync());
        synced.and_then(|()| sync_parent(&self.path)).map_err(failure("write", &self.path))?;
        self.finished = true;
        Ok(())
    }
}

impl Drop for NewFile {
    fn drop(&mut self) {
        if !self.finished {
            let _ = fs::remove_file(&self.path);
        }
    }
}

impl Storage for Local {
    fn read(&self, key: &str) -> Result<Bytes> {
        let absent = |error: io::Error| if is_absent(&error) { ErrorKind::NotFound.into() } else { error };
        Ok(fs::read(key).map_err(absent).map_err(failure("read", key))?.into())
    }

    fn read_ranges(&self, key: &str, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        let mut file = File::open(key).map_err(failure("read", key))?;
        let size = file.metadata().map_err(failure("read", key))?.len();
        let mut read = |range: &Range<u64>| {
            if range.end > size {
                return Err(io::Error::other(format!("it is corrupt: it has {size} bytes, not {} or more", range.end)));
            }
            let length = range.end.saturating_sub(range.start);
            let mut bytes = Vec::with_capacity(length as usize);
            file.seek(io::SeekFrom::Start(range.start))?;
            match (&file).take(length).read_to_end(&mut bytes)? as u64 == length {
                true => Ok(Bytes::from(bytes)),
                false => Err(ErrorKind::UnexpectedEof.into()),
            }
        };
        ranges.iter().map(|range| read(range).map_err(failure("read", key))).collect()
    }

    fn stat(&self, key: &str) -> Result<Option<Entry>> {
        match fs::metadata(key) {
            Ok(metadata) => Ok(metadata.is_file().then(|| entry(String::new(), &metadata))),
            Err(error) if is_absent(&error) => Ok(None),
            Err(error) => Err(failure("read", key)(error)),
        }
    }

    fn list(&self, folder: &str, after: &str) -> Result<Vec<Entry>> {
        let mut found = Vec::new();
        walk(Path::new(folder), "", after, &mut found).map_err(failure("list", folder))?;
        found.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(found)
    }

    fn folders(&self, folder: &str) -> Result<Vec<String>> {
        let children = match fs::read_dir(folder) {
            Err(error) if is_absent(&error) => return Ok(Vec::new()),
            children => children.and_then(Iterator::collect::<io::Result<Vec<_>>>).map_err(failure("list", folder))?,
        };
        let folders = children.iter().filter(|child| child.file_type().is_ok_and(|kind| kind.is_dir()));
        let mut names: Vec<String> = folders.map(|child| child.file_name().to_string_lossy().into_owned()).collect();
        names.sort();
        Ok(names)
    }

    fn put(&self, key: &str, bytes: Bytes) -> Result<()> {
        let path = Path::new(key);
        let renamed = NewFile::staged(path, &bytes).and_then(|staged| fs::rename(&staged.path, path));
        renamed.and_then(|()| sync_parent(path)).map_err(failure("write", key))
    }

    fn put_if_absent(&self, key: &str, bytes: Bytes) -> Result<Put> {
        let path = Path::new(key);
        let staged = NewFile::staged(path, &bytes).map_err(failure("write", key))?;
        // Unlike a rename, a link never replaces its target.
        match fs::hard_link(&staged.path, path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(Put::Taken),
            Err(error) => Err(failure("write", key)(error)),
            Ok(()) => {
                drop(staged);
                Ok(sync_parent(path).map_or_else(|error| Put::Unknown(failure("write", key)(error)), |()| Put::Created))
            }
        }
    }

    fn upload(&self, key: &str) -> Result<Box<dyn Upload>> {
        Ok(Box::new(NewFile::create(key.into()).map_err(failure("write", key))?))
    }

    fn delete(&self, keys: &[String]) -> Result<()> {
        keys.iter().try_for_each(|key| match fs::remove_file(key) {
            Err(error) if !is_absent(&error) => Err(failure("delete", key)(error)),
            _ => Ok(()),
        })
    }

    fn remove_empty_folder(&self, folder: &str) {
        let _ = fs::remove_dir(folder);
    }
}
