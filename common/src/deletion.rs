//! Deletion vectors: the positions of the rows that a file still holds but the table does not.

use crate::storage::{Location, Stores, encode_path};
use crate::{Error, Kind, Result, fail};
use dredge_proto::DeletionVector;
use roaring::RoaringTreemap;
use uuid::Uuid;

const MAGIC: u32 = 1_681_511_377;
const FILE_FORMAT: u8 = 1;
const ENCODED_UUID_CHARS: usize = 20;

fn file_name(id: Uuid) -> String {
    format!("deletion_vector_{id}.bin")
}

/// The path of the file that holds a vector, as the log would spell it, unless the vector is inline.
pub fn path(vector: &DeletionVector) -> Result<Option<String>> {
    let text = &vector.path_or_inline_dv;
    match vector.storage_type.as_str() {
        "i" => Ok(None),
        "p" => Ok(Some(text.clone())),
        "u" => {
            let parts = text.len().checked_sub(ENCODED_UUID_CHARS).and_then(|start| text.split_at_checked(start));
            let named = parts.and_then(|(folder, id)| Some((folder, Uuid::from_slice(&z85::decode(id).ok()?).ok()?)));
            let Some((folder, id)) = named else { fail!(Storage, "'{text}' does not name a deletion vector") };
            Ok(Some(encode_path(format!("{folder}/{}", file_name(id)).trim_start_matches('/'))))
        }
        other => fail!(Unsupported, "deletion vectors of storage type '{other}' are not supported"),
    }
}

pub fn read(vector: &DeletionVector, root: &Location, stores: &Stores) -> Result<RoaringTreemap> {
    let size = vector.size_in_bytes as usize;
    let file = path(vector)?.map(|path| stores.logged(root, &path)).transpose()?;
    let bytes = match &file {
        None => z85::decode(&vector.path_or_inline_dv).ok(),
        Some(file) => {
            let start = u64::from(vector.offset.unwrap_or(0)) + 4;
            let framed = file.read_range(start..start + size as u64 + 4)?;
            (crc32fast::hash(&framed[..size]).to_be_bytes() == framed[size..]).then(|| framed.to_vec())
        }
    };
    let rows = bytes.and_then(|bytes| {
        RoaringTreemap::deserialize_from(bytes.get(..size)?.strip_prefix(&MAGIC.to_le_bytes())?).ok()
    });
    rows.filter(|rows| rows.len() == vector.cardinality).ok_or_else(|| {
        let place = file.map_or("the log".into(), |file| file.to_string());
        Error::new(Kind::Storage, format!("the deletion vector in {place} is corrupt"))
    })
}

/// A vector that is held in its descriptor.
pub fn inline(mut rows: RoaringTreemap) -> Result<DeletionVector> {
    rows.optimize();
    let mut bytes = MAGIC.to_le_bytes().to_vec();
    rows.serialize_into(&mut bytes)?;
    let size_in_bytes = bytes.len() as u32;
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    let (storage_type, path_or_inline_dv) = ("i".into(), z85::encode(bytes));
    Ok(DeletionVector { storage_type, path_or_inline_dv, offset: None, size_in_bytes, cardinality: rows.len() })
}

/// One file that holds the vectors of several data files.
pub struct VectorFile {
    id: Uuid,
    bytes: Vec<u8>,
}

impl Default for VectorFile {
    fn default() -> Self {
        Self { id: Uuid::new_v4(), bytes: vec![FILE_FORMAT] }
    }
}

impl VectorFile {
    pub fn push(&mut self, rows: &RoaringTreemap) -> Result<DeletionVector> {
        let mut vector = MAGIC.to_le_bytes().to_vec();
        rows.serialize_into(&mut vector)?;
        let (offset, size) = (self.bytes.len() as u32, vector.len() as u32);
        self.bytes.extend(size.to_be_bytes());
        self.bytes.extend(&vector);
        self.bytes.extend(crc32fast::hash(&vector).to_be_bytes());
        Ok(DeletionVector {
            storage_type: "u".into(),
            path_or_inline_dv: z85::encode(self.id.as_bytes()),
            offset: Some(offset),
            size_in_bytes: size,
            cardinality: rows.len(),
        })
    }

    /// The file's name and contents, unless it holds no vector.
    pub fn finish(self) -> Option<(String, Vec<u8>)> {
        (self.bytes.len() > 1).then(|| (file_name(self.id), self.bytes))
    }
}
