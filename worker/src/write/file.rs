//! One new data file, streamed to storage a row group at a time.

use super::column::{Chunk, summary};
use super::{Chunks, Target};
use dredge_common::Result;
use dredge_common::stats::{self, Summary};
use dredge_common::storage::{Upload, encode_path};
use dredge_proto::{Add, ColumnPath, NullableMap};
use parquet::file::properties::WriterProperties;
use parquet::file::writer::SerializedFileWriter;
use std::io::{BufWriter, Write};
use std::sync::Arc;

struct Counted {
    upload: BufWriter<Box<dyn Upload>>,
    bytes: u64,
}

impl Write for Counted {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.upload.write(bytes).inspect(|written| self.bytes += *written as u64)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        self.upload.flush()
    }
}

pub struct FileWriter<'t> {
    target: &'t Target,
    path: String,
    partition: NullableMap,
    writer: SerializedFileWriter<Counted>,
    rows: u64,
    bytes_copied: u64,
    /// By leaf. `None` for a leaf that gets no statistics.
    summaries: Vec<Option<Summary>>,
    paths: Vec<ColumnPath>,
}

impl<'t> FileWriter<'t> {
    pub fn create(target: &'t Target, partition: &NullableMap) -> Result<Self> {
        let path = target.new_path(partition);
        let upload = BufWriter::with_capacity(256 << 10, target.table.root.join(&path).upload()?);
        let properties = Arc::new(WriterProperties::builder().build());
        let paths: Vec<ColumnPath> = target.parquet.columns().iter().map(|leaf| leaf.path().parts().to_vec()).collect();
        Ok(Self {
            writer: SerializedFileWriter::new(
                Counted { upload, bytes: 0 },
                target.parquet.root_schema_ptr(),
                properties,
            )?,
            summaries: paths.iter().map(|path| target.stats_columns.contains(path).then(Summary::default)).collect(),
            partition: partition.clone(),
            rows: 0,
            bytes_copied: 0,
            target,
            path,
            paths,
        })
    }

    pub fn bytes(&self) -> u64 {
        self.writer.bytes_written() as u64
    }

    /// Adds a row group, given as the chunks of every stored column in order.
    pub fn append(&mut self, columns: Vec<Chunks>) -> Result<()> {
        self.target.table.resources.control.check()?;
        let mut group = self.writer.next_row_group()?;
        for (leaf, (mut chunk, has_nan)) in columns.into_iter().flat_map(|chunks| chunks.0).enumerate() {
            self.summaries[leaf] = self.summaries[leaf].take().and_then(|mut so_far| {
                so_far.merge(summary(chunk.metadata(), self.target.table.shape.follow(&self.paths[leaf])?.1, has_nan)?);
                Some(so_far)
            });
            if has_nan {
                chunk.drop_bounds()?;
            }
            match chunk {
                Chunk::Encoded(chunk) => chunk.append_to_row_group(&mut group)?,
                Chunk::Flat(pages, close) => group.append_column(&pages, close)?,
                Chunk::Copied(pieces, close) => {
                    self.bytes_copied += close.bytes_written;
                    group.append_column(&pieces, close)?;
                }
            }
        }
        self.rows += group.close()?.num_rows() as u64;
        Ok(())
    }

    /// Makes the file durable, and adds it to the task's outcome.
    pub fn finish(self, tags: Option<NullableMap>) -> Result<()> {
        let Counted { upload, bytes } = self.writer.into_inner()?;
        upload.into_inner().map_err(std::io::IntoInnerError::into_error)?.finish()?;
        let shape = &self.target.table.shape;
        let columns = self.paths.iter().zip(&self.summaries);
        let columns: Vec<_> =
            columns.filter_map(|(path, summary)| Some((path, shape.follow(path)?.1, summary.as_ref()?))).collect();
        let add = Add {
            path: encode_path(&self.path),
            partition_values: self.partition,
            size: bytes,
            modification_time: chrono::Utc::now().timestamp_millis(),
            data_change: true,
            stats: Some(stats::render(self.rows, &columns, self.target.output.deletion_vectors)),
            tags,
            ..Add::default()
        };
        let mut outcome = self.target.outcome();
        outcome.bytes_written += add.size;
        outcome.bytes_copied += self.bytes_copied;
        outcome.added.push(add);
        Ok(())
    }
}
