//! S3, Google Cloud Storage and Azure, through `object_store`.
//!
//! Requests run on a runtime of their own, so that busy CPU threads cannot time them out. A request
//! that meets 429 or 5xx backs off while it keeps its place among the limited number in flight, so
//! a throttled store sees the whole process slow down.

use super::{Entry, Put, Storage, Upload};
use crate::{Error, Kind, Result, fail};
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use object_store::azure::MicrosoftAzureBuilder;
use object_store::gcp::GoogleCloudStorageBuilder;
use object_store::limit::LimitStore;
use object_store::path::Path;
use object_store::{
    BackoffConfig, GetOptions, MultipartUpload, ObjectStore, ObjectStoreExt, PutMode, PutPayload, PutPayloadMut,
    RetryConfig,
};
use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use tokio::runtime::{Handle, Runtime};
use tokio::task::JoinHandle;

const REQUESTS_IN_FLIGHT: usize = 64;
/// Reads are cut, and uploads sent, in parts of this size.
const PART_BYTES: usize = 8 << 20;
const PARTS_IN_FLIGHT: usize = 4;

type StoreResult<T> = object_store::Result<T>;

#[derive(Clone)]
pub struct Cloud {
    base: String,
    store: Arc<dyn ObjectStore>,
    runtime: Handle,
    condition_holds: Arc<OnceLock<()>>,
}

fn runtime() -> Result<Handle> {
    static RUNTIME: OnceLock<std::io::Result<Runtime>> = OnceLock::new();
    let build = || tokio::runtime::Builder::new_multi_thread().thread_name("storage").enable_all().build();
    RUNTIME.get_or_init(build).as_ref().map(|runtime| runtime.handle().clone()).map_err(Error::internal)
}

fn retries() -> Result<RetryConfig> {
    let max_retries = match std::env::var("DREDGE_STORAGE_RETRIES").map(|count| count.parse()) {
        Err(_) => 10,
        Ok(Ok(count)) => count,
        Ok(Err(_)) => fail!(Request, "DREDGE_STORAGE_RETRIES must be a whole number"),
    };
    let backoff =
        BackoffConfig { init_backoff: Duration::from_millis(100), max_backoff: Duration::from_secs(10), base: 3.0 };
    Ok(RetryConfig { backoff, max_retries, retry_timeout: Duration::from_secs(180) })
}

/// Drops what could be a credential from a client's message: the query of a URL, where Azure keeps
/// its signature, and the details that S3 echoes after its own message.
fn redacted(message: &str) -> String {
    let message = message.split_once("</Message>").map_or(message, |(head, _)| head);
    let words = message.split(' ').map(|word| match word.split_once('?') {
        Some((url, _)) if url.contains("://") => url,
        _ => word,
    });
    words.collect::<Vec<_>>().join(" ")
}

impl Cloud {
    pub fn connect(base: &str) -> Result<Self> {
        fn limited(store: impl ObjectStore) -> Arc<dyn ObjectStore> {
            Arc::new(LimitStore::new(store, REQUESTS_IN_FLIGHT))
        }
        let store = match base.split_once(':').map_or("", |(scheme, _)| scheme) {
            "s3" => super::aws::builder()?.with_url(base).with_retry(retries()?).build().map(limited),
            "gs" => GoogleCloudStorageBuilder::from_env().with_url(base).with_retry(retries()?).build().map(limited),
            "az" | "abfs" | "abfss" => azure().with_url(base).with_retry(retries()?).build().map(limited),
            scheme => {
                fail!(Request, "{scheme}: is not a known kind of URL; use a path, file:, s3:, s3a:, gs:, az: or abfss:")
            }
        };
        let store =
            store.map_err(|error| Error::new(Kind::Request, format!("{base}: {}", redacted(&error.to_string()))))?;
        Ok(Self { base: base.into(), store, runtime: runtime()?, condition_holds: Arc::default() })
    }

    fn path(&self, key: &str) -> Result<Path> {
        Path::parse(key).map_err(|error| Error::new(Kind::Request, format!("{}/{key}: {error}", self.base)))
    }

    fn failure(&self, verb: &str, key: &str, error: object_store::Error) -> Error {
        match error {
            object_store::Error::NotFound { path, .. } if verb == "read" => {
                Error::new(Kind::Missing, format!("the file {}/{path} is missing", self.base))
            }
            _ => Error::new(
                Kind::Storage,
                format!("cannot {verb} {}/{key}: {}", self.base, redacted(&error.to_string())),
            ),
        }
    }

    /// Runs requests about `key`, and waits for them.
    fn call<T, F>(&self, verb: &str, key: &str, request: impl FnOnce(Arc<dyn ObjectStore>, Path) -> F) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = StoreResult<T>> + Send + 'static,
    {
        let running = self.runtime.spawn(request(self.store.clone(), self.path(key)?));
        wait(running)?.map_err(|error| self.failure(verb, key, error))
    }
}

fn wait<T>(running: JoinHandle<T>) -> Result<T> {
    // The caller may itself be inside a tokio task, whose budget would never be refilled.
    futures::executor::block_on(tokio::task::unconstrained(running)).map_err(Error::internal)
}

/// Adds the connection string, which Azure's own tools read and `object_store` does not.
fn azure() -> MicrosoftAzureBuilder {
    let connection = std::env::var("AZURE_STORAGE_CONNECTION_STRING").unwrap_or_default();
    let pairs = connection.split(';').filter_map(|pair| pair.split_once('='));
    pairs.fold(MicrosoftAzureBuilder::from_env(), |builder, (name, value)| match name {
        "AccountName" => builder.with_account(value),
        "AccountKey" => builder.with_access_key(value),
        "BlobEndpoint" => builder.with_allow_http(value.starts_with("http:")).with_endpoint(value.into()),
        "SharedAccessSignature" => builder.with_config(object_store::azure::AzureConfigKey::SasKey, value),
        _ => builder,
    })
}

async fn get_in_parts(store: Arc<dyn ObjectStore>, path: Path, range: Range<u64>) -> StoreResult<Bytes> {
    let mut bytes = vec![0; range.end.saturating_sub(range.start) as usize];
    let mut parts = Vec::new();
    for (room, start) in bytes.chunks_mut(PART_BYTES).zip(range.step_by(PART_BYTES)) {
        parts.push(get_into(room, &*store, &path, start));
    }
    futures::future::try_join_all(parts).await?;
    Ok(bytes.into())
}

async fn get_into(mut room: &mut [u8], store: &dyn ObjectStore, path: &Path, start: u64) -> StoreResult<()> {
    let corrupt = || object_store::Error::Generic { store: "read", source: "it is corrupt: it ends too early".into() };
    let options = GetOptions::new().with_range(Some(start..start + room.len() as u64));
    let mut body = store.get_opts(path, options).await?.into_stream();
    while let Some(piece) = body.try_next().await? {
        room.split_off_mut(..piece.len()).ok_or_else(corrupt)?.copy_from_slice(&piece);
    }
    if room.is_empty() { Ok(()) } else { Err(corrupt()) }
}

fn entry(name: &str, object: &object_store::ObjectMeta) -> Entry {
    Entry { name: name.into(), size: object.size, modified: object.last_modified.timestamp_millis() }
}

impl Storage for Cloud {
    fn read(&self, key: &str) -> Result<Bytes> {
        self.call("read", key, |store, path| async move { store.get(&path).await?.bytes().await })
    }

    fn read_each(&self, keys: &[String]) -> Result<Vec<Bytes>> {
        let paths = keys.iter().map(|key| self.path(key)).collect::<Result<Vec<_>>>()?;
        self.call("read", keys.first().map_or("", String::as_str), |store, _| {
            let reads = futures::stream::iter(paths).map(move |path| {
                let store = store.clone();
                async move { store.get(&path).await?.bytes().await }
            });
            reads.buffered(REQUESTS_IN_FLIGHT / 2).try_collect()
        })
    }

    fn read_ranges(&self, key: &str, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        let ranges = ranges.to_vec();
        self.call("read", key, |store, path| async move {
            let fetch = |range| get_in_parts(store.clone(), path.clone(), range);
            object_store::coalesce_ranges(&ranges, fetch, object_store::OBJECT_STORE_COALESCE_DEFAULT).await
        })
    }

    fn stat(&self, key: &str) -> Result<Option<Entry>> {
        if key.is_empty() {
            return Ok(None);
        }
        match self.call("read", key, |store, path| async move { store.head(&path).await }) {
            Err(error) if error.kind == Kind::Missing => Ok(None),
            object => Ok(Some(entry("", &object?))),
        }
    }

    fn list(&self, folder: &str, after: &str) -> Result<Vec<Entry>> {
        let prefix = if folder.is_empty() { String::new() } else { format!("{folder}/") };
        // Azure's emulator, and accounts with a hierarchical namespace, mishandle an offset.
        let seeks = !after.is_empty() && !self.base.starts_with('a');
        let offset = self.path(&format!("{prefix}{after}"))?;
        let objects: Vec<_> = self.call("list", folder, |store, path| match seeks {
            true => store.list_with_offset(Some(&path), &offset).try_collect(),
            false => store.list(Some(&path)).try_collect(),
        })?;
        let named =
            objects.iter().filter_map(|object| Some(entry(object.location.as_ref().strip_prefix(&prefix)?, object)));
        let mut entries: Vec<Entry> = named.filter(|entry| entry.name.as_str() > after).collect();
        entries.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(entries)
    }

    fn folders(&self, folder: &str) -> Result<Vec<String>> {
        let listed =
            self.call("list", folder, |store, path| async move { store.list_with_delimiter(Some(&path)).await })?;
        let mut names: Vec<String> =
            listed.common_prefixes.iter().filter_map(Path::filename).map(String::from).collect();
        names.sort();
        Ok(names)
    }

    fn put(&self, key: &str, bytes: Bytes) -> Result<()> {
        self.call("write", key, |store, path| async move { store.put(&path, bytes.into()).await.map(drop) })
    }

    fn put_if_absent(&self, key: &str, bytes: Bytes) -> Result<Put> {
        use object_store::Error::*;
        let put = |store: Arc<dyn ObjectStore>, path| async move {
            Ok(store.put_opts(&path, bytes.into(), PutMode::Create.into()).await)
        };
        match self.call("write", key, put)? {
            Ok(_) => Ok(Put::Created),
            Err(AlreadyExists { .. } | Precondition { .. }) => Ok(Put::Taken),
            Err(NotImplemented { .. }) => {
                fail!(Unsupported, "conditional put is switched off for {}; dredge commits by it", self.base)
            }
            // Even a refusal may answer the client's retry of a request that was stored.
            Err(error) => Ok(Put::Unknown(self.failure("write", key, error))),
        }
    }

    fn upload(&self, key: &str) -> Result<Box<dyn Upload>> {
        let (cloud, key) = (self.clone(), key.into());
        Ok(Box::new(Parts { cloud, key, buffer: empty_part(), upload: None, sending: VecDeque::new() }))
    }

    fn delete(&self, keys: &[String]) -> Result<()> {
        let paths = keys.iter().map(|key| self.path(key)).collect::<Result<Vec<_>>>()?;
        let delete = || {
            self.call("delete", keys.first().map_or("", String::as_str), |store, _| {
                let results = store.delete_stream(futures::stream::iter(paths.clone()).map(Ok).boxed());
                let failures = results
                    .filter(|result| std::future::ready(!matches!(result, Err(object_store::Error::NotFound { .. }))));
                failures.try_for_each(|_| std::future::ready(Ok(())))
            })
        };
        // A bulk delete is a POST, which the client does not repeat when its connection breaks.
        delete().or_else(|_| delete())
    }

    fn check_put_if_absent(&self, folder: &str) -> Result<()> {
        if self.condition_holds.get().is_some() {
            return Ok(());
        }
        let key = format!("{folder}/_dredge/probe-{}", uuid::Uuid::new_v4()).trim_start_matches('/').to_string();
        self.put(&key, Bytes::from_static(b"first"))?;
        let probe = || self.put_if_absent(&key, Bytes::from_static(b"second"));
        // The client does not repeat such a put when its connection breaks, as one that was kept open may.
        let second = probe().and_then(|put| if matches!(put, Put::Unknown(_)) { probe() } else { Ok(put) });
        let _ = self.delete(&[key]);
        match second? {
            Put::Taken => _ = self.condition_holds.set(()),
            Put::Unknown(error) => return Err(error.within("the store must support conditional put (If-None-Match)")),
            Put::Created => fail!(
                Unsupported,
                "{} ignores conditional put (If-None-Match), so a commit could overwrite another; use a store that enforces it",
                self.base
            ),
        }
        Ok(())
    }

    fn is_remote(&self) -> bool {
        true
    }
}

/// One put for a small file, a multipart upload for a large one.
struct Parts {
    cloud: Cloud,
    key: String,
    buffer: PutPayloadMut,
    upload: Option<Box<dyn MultipartUpload>>,
    sending: VecDeque<JoinHandle<StoreResult<()>>>,
}

/// It grows in blocks, so that nothing is moved.
fn empty_part() -> PutPayloadMut {
    PutPayloadMut::new().with_block_size(256 << 10)
}

impl Parts {
    fn take_part(&mut self) -> PutPayload {
        std::mem::replace(&mut self.buffer, empty_part()).freeze()
    }

    fn send(&mut self) -> Result<()> {
        let mut upload = match self.upload.take() {
            Some(upload) => upload,
            None => {
                self.cloud.call("write", &self.key, |store, path| async move { store.put_multipart(&path).await })?
            }
        };
        let sending = upload.put_part(self.take_part());
        self.sending.push_back(self.cloud.runtime.spawn(sending));
        self.upload = Some(upload);
        self.wait_until(PARTS_IN_FLIGHT)
    }

    fn wait_until(&mut self, in_flight: usize) -> Result<()> {
        while self.sending.len() > in_flight
            && let Some(part) = self.sending.pop_front()
        {
            wait(part)?.map_err(|error| self.cloud.failure("write", &self.key, error))?;
        }
        Ok(())
    }
}

impl std::io::Write for Parts {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        // Some stores insist on parts of equal size.
        let taken = bytes.len().min(PART_BYTES - self.buffer.content_length());
        self.buffer.extend_from_slice(&bytes[..taken]);
        if self.buffer.content_length() == PART_BYTES {
            self.send()?;
        }
        Ok(taken)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

impl Upload for Parts {
    fn finish(mut self: Box<Self>) -> Result<()> {
        if self.upload.is_none() {
            let whole = self.take_part();
            let put = |store: Arc<dyn ObjectStore>, path| async move { store.put(&path, whole).await.map(drop) };
            return self.cloud.call("write", &self.key, put);
        }
        if !self.buffer.is_empty() {
            self.send()?;
        }
        self.wait_until(0)?;
        let Some(mut upload) = self.upload.take() else { return Ok(()) };
        self.cloud.call("write", &self.key, |_, _| async move {
            let completed = upload.complete().await;
            if completed.is_err() {
                let _ = upload.abort().await;
            }
            completed.map(drop)
        })
    }
}

impl Drop for Parts {
    /// The parts of an upload that is neither completed nor aborted are billed for ever.
    fn drop(&mut self) {
        for part in self.sending.drain(..) {
            // A part still on its way could outlive the abort, so each is waited for.
            let _ = wait(part);
        }
        if let Some(mut upload) = self.upload.take() {
            let _ = self.cloud.call("abort", &self.key, |_, _| async move { upload.abort().await });
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn messages_lose_signatures_and_echoed_keys() {
        let azure = super::redacted("Error performing GET https://a.example/c/k?sv=1&sig=secret in 2s");
        assert_eq!(azure, "Error performing GET https://a.example/c/k in 2s");
        assert!(!super::redacted("403: <Message>No</Message><AWSAccessKeyId>secret").contains("secret"));
    }
}
