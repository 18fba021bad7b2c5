//! The one error type. Its kinds say what the caller should do, and map to exit codes.

use arrow::error::ArrowError;
use datafusion::error::DataFusionError;
use serde::{Deserialize, Serialize};
use std::fmt::Display;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    /// Storage, the network or dredge itself failed: try again.
    Storage,
    /// A file that should be there is not, or is no longer the one that was planned on.
    Missing,
    /// The request is wrong: change it.
    Request,
    /// Another writer got in the way.
    Conflict,
    /// A row is refused: change the data.
    Data,
    /// The table or the store needs something that dredge lacks.
    Unsupported,
    /// The commit may or may not have happened: run the same job id again.
    CommitUnknown,
    /// Two things that should hold the same rows do not.
    Different,
    /// Stopped by this signal.
    Interrupted(u8),
}

impl Kind {
    /// `None` for success.
    pub fn of_exit_code(code: u8) -> Option<Self> {
        let kinds = [
            Self::Request,
            Self::Conflict,
            Self::Data,
            Self::Unsupported,
            Self::CommitUnknown,
            Self::Different,
            Self::Interrupted(code & 127),
        ];
        (code != 0).then(|| kinds.into_iter().find(|kind| kind.exit_code() == code).unwrap_or(Self::Storage))
    }

    pub fn exit_code(self) -> u8 {
        match self {
            Self::Storage | Self::Missing => 1,
            Self::Request => 2,
            Self::Conflict => 3,
            Self::Data => 4,
            Self::Unsupported => 5,
            Self::CommitUnknown => 6,
            Self::Different => 7,
            Self::Interrupted(signal) => 128 + signal,
        }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Error {
    pub kind: Kind,
    pub message: String,
}

impl Error {
    pub fn new(kind: Kind, message: impl Display) -> Self {
        Self { kind, message: message.to_string() }
    }

    /// A fault in dredge itself.
    pub fn internal(message: impl Display) -> Self {
        Self::new(Kind::Storage, format!("internal error: {message}"))
    }

    pub fn spill(folder: impl Display, cause: impl Display) -> Self {
        Self::new(Kind::Storage, format!("cannot spill to {folder}: {cause}; choose another --spill-dir"))
    }

    /// Says where the error happened.
    pub fn within(self, place: impl Display) -> Self {
        Self::new(self.kind, format!("{place}: {}", self.message))
    }
}

/// Returns an error of the given kind, with a formatted message.
#[macro_export]
macro_rules! fail {
    ($kind:ident, $($message:tt)+) => {
        return Err($crate::Error::new($crate::Kind::$kind, format!($($message)+)).into())
    };
}

impl Display for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// Finds one of our own errors among the causes of a library's.
fn ours(error: &(dyn std::error::Error + 'static)) -> Option<Error> {
    if let Some(error) = error.downcast_ref::<Error>() {
        return Some(error.clone());
    }
    match error.downcast_ref::<std::io::Error>().and_then(|error| error.get_ref()) {
        Some(inner) => ours(inner),
        None => ours(error.source()?),
    }
}

fn from_arrow(error: &ArrowError) -> Error {
    match error {
        ArrowError::DivideByZero => Error::new(Kind::Data, "division by zero; use try_divide to get null instead"),
        ArrowError::ArithmeticOverflow(cause) => Error::new(Kind::Data, format!("arithmetic overflow: {cause}")),
        ArrowError::CastError(cause) if cause.contains("not supported") => Error::new(Kind::Request, cause),
        ArrowError::CastError(cause)
        | ArrowError::ParseError(cause)
        | ArrowError::ComputeError(cause)
        | ArrowError::InvalidArgumentError(cause) => Error::new(Kind::Data, cause),
        other => Error::new(Kind::Storage, other),
    }
}

impl From<ArrowError> for Error {
    fn from(error: ArrowError) -> Self {
        Self::from(&error)
    }
}

impl From<&ArrowError> for Error {
    fn from(error: &ArrowError) -> Self {
        ours(error).unwrap_or_else(|| from_arrow(error))
    }
}

impl From<DataFusionError> for Error {
    fn from(error: DataFusionError) -> Self {
        Self::from(&error)
    }
}

impl From<&DataFusionError> for Error {
    fn from(error: &DataFusionError) -> Self {
        ours(error).unwrap_or_else(|| match error.find_root() {
            // Tables are read and written by our own nodes, so DataFusion's only files are its spills.
            DataFusionError::IoError(cause) => Self::spill("disk", cause),
            DataFusionError::ArrowError(cause, _) => match &**cause {
                ArrowError::IoError(_, cause) => Self::spill("disk", cause),
                cause => from_arrow(cause),
            },
            DataFusionError::Execution(cause) => Self::new(Kind::Data, cause),
            DataFusionError::Plan(cause) | DataFusionError::Configuration(cause) => Self::new(Kind::Request, cause),
            DataFusionError::NotImplemented(cause) => Self::new(Kind::Request, format!("not supported: {cause}")),
            root @ (DataFusionError::SQL(..) | DataFusionError::SchemaError(..)) => {
                Self::new(Kind::Request, root.strip_backtrace())
            }
            DataFusionError::ResourcesExhausted(cause) => {
                Self::new(Kind::Storage, format!("out of memory; raise --memory. {cause}"))
            }
            root => Self::new(Kind::Storage, root.strip_backtrace()),
        })
    }
}

impl From<parquet::errors::ParquetError> for Error {
    fn from(error: parquet::errors::ParquetError) -> Self {
        ours(&error).unwrap_or_else(|| Self::new(Kind::Storage, error))
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        ours(&error).unwrap_or_else(|| Self::new(Kind::Storage, error))
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        Self::new(Kind::Storage, error)
    }
}

impl From<Error> for DataFusionError {
    fn from(error: Error) -> Self {
        Self::External(Box::new(error))
    }
}

impl From<Error> for std::io::Error {
    fn from(error: Error) -> Self {
        Self::other(error)
    }
}
