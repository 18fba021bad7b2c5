//! Rows set aside for later, as Arrow IPC streams.

use crate::Resources;
use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::datatypes::DataType;
use arrow::ipc::reader::StreamDecoder;
use arrow::ipc::writer::StreamWriter;
use bytes::Bytes;
use dredge_common::Result;
use dredge_proto::StoredRows;
use std::sync::Arc;

/// About how many bytes a batch's own rows take, whatever buffers they share with other batches.
pub fn weight(batch: &RecordBatch) -> usize {
    batch.columns().iter().map(|column| array_weight(column)).sum()
}

pub fn array_weight(array: &dyn Array) -> usize {
    let within = |values: &dyn Array, offsets: &[i32]| {
        let (first, last) = (offsets[0] as usize, offsets[offsets.len() - 1] as usize);
        4 * offsets.len() + array_weight(&values.slice(first, last - first))
    };
    match array.data_type() {
        DataType::Utf8View => 16 * array.len() + array.as_string_view().total_buffer_bytes_used(),
        DataType::Struct(_) => array.as_struct().columns().iter().map(|column| array_weight(column)).sum(),
        DataType::List(_) => within(array.as_list::<i32>().values(), array.as_list::<i32>().offsets()),
        DataType::Map(..) => within(array.as_map().entries(), array.as_map().offsets()),
        kind if kind.is_primitive() => array.len() * kind.primitive_width().unwrap_or(0),
        _ => array.to_data().get_slice_memory_size().unwrap_or_else(|_| array.get_array_memory_size()),
    }
}

/// The same rows, without the pages of other rows that string views keep alive.
pub fn detached(batch: &RecordBatch) -> Result<RecordBatch> {
    let options = arrow::array::RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
    Ok(RecordBatch::try_new_with_options(batch.schema(), detached_arrays(batch.columns())?, &options)?)
}

pub fn detached_arrays(arrays: &[ArrayRef]) -> Result<Vec<ArrayRef>> {
    fn detach(array: &ArrayRef) -> Result<ArrayRef> {
        match array.data_type() {
            DataType::Utf8View => Ok(Arc::new(array.as_string_view().gc())),
            kind if kind.is_nested() => {
                let data = array.to_data();
                let children = data
                    .child_data()
                    .iter()
                    .map(|child| Ok(detach(&arrow::array::make_array(child.clone()))?.to_data()));
                let children = children.collect::<Result<_>>()?;
                Ok(arrow::array::make_array(data.into_builder().child_data(children).build()?))
            }
            _ => Ok(array.clone()),
        }
    }
    arrays.iter().map(detach).collect()
}

/// Appends batches of one schema, as one stream.
pub fn encode(batches: &[RecordBatch], bytes: &mut Vec<u8>) -> Result<()> {
    let Some(first) = batches.first() else { return Ok(()) };
    let mut writer = StreamWriter::try_new(bytes, &first.schema())?;
    for batch in batches {
        writer.write(&detached(batch)?)?;
    }
    Ok(writer.finish()?)
}

/// The batches keep the stream's bytes, and copy none.
pub fn decode(stream: Bytes) -> Result<Vec<RecordBatch>> {
    let (mut decoder, mut rest) = (StreamDecoder::new(), stream.into());
    let batches = std::iter::from_fn(|| decoder.decode(&mut rest).transpose()).collect::<Result<_, _>>()?;
    decoder.finish()?;
    Ok(batches)
}

/// Reads one part at a time.
pub fn load<'a>(resources: &'a Resources, parts: &'a [StoredRows]) -> impl Iterator<Item = Result<RecordBatch>> + 'a {
    parts.iter().flat_map(|part| {
        let stream = resources.stores.locate(&part.address).and_then(|file| file.read_range(part.bytes.clone()));
        match stream.and_then(decode) {
            Ok(batches) => batches.into_iter().map(Ok).collect(),
            Err(error) => vec![Err(error)],
        }
    })
}
