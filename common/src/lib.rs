//! What coordinator and worker share: errors, settings, storage, schemas, partition values,
//! statistics and deletion vectors.

pub mod control;
pub mod deletion;
mod error;
pub mod network;
pub mod partition;
pub mod schema;
pub mod settings;
pub mod stats;
pub mod storage;
pub mod units;
pub mod value;

pub use error::{Error, Kind, Result};
