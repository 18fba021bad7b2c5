//! What coordinator and worker share: errors, settings, storage, schemas, partition values,
//! statistics and deletion vectors.

pub mod checkpointed;
pub mod control;
pub mod deletion;
mod error;
pub mod fingerprint;
pub mod network;
pub mod partition;
pub mod replay;
pub mod schema;
pub mod settings;
pub mod stats;
pub mod storage;
pub mod units;
pub mod value;

pub use error::{Error, Kind, Result};
