//! The settings of a session, changed by `SET` and `--set`.

use crate::units::parse_size;
use crate::{Error, Kind, Result, fail};
use parquet::basic::Compression;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// A setting's name, what it accepts, and its default.
pub struct Setting {
    pub name: &'static str,
    aliases: &'static [&'static str],
    accepts: Accepts,
    default: Option<&'static str>,
}

enum Accepts {
    Size,
    /// A size, or -1 for none.
    Limit,
    Count,
    Text,
    Zone,
    Codec,
    OneOf(&'static [&'static str]),
}

const BOOLEAN: Accepts = Accepts::OneOf(&["true", "false"]);

const fn setting(name: &'static str, accepts: Accepts, default: Option<&'static str>) -> Setting {
    Setting { name, aliases: &[], accepts, default }
}

pub const TARGET_SIZE: Setting = Setting {
    aliases: &["spark.databricks.delta.optimize.maxFileSize"],
    ..setting("dredge.targetFileSize", Accepts::Size, None)
};
pub const TASK_SIZE: Setting = setting("dredge.taskSize", Accepts::Size, None);
pub const CONFLICT_RETRIES: Setting = setting("dredge.conflictRetries", Accepts::Count, Some("10"));
pub const CSV_HEADER: Setting = setting("dredge.csv.header", BOOLEAN, Some("true"));
pub const DELTA_ENCODING: Setting = setting("dredge.parquet.deltaEncoding", BOOLEAN, Some("true"));
pub const CODEC: Setting = setting("spark.sql.parquet.compression.codec", Accepts::Codec, None);
pub const AUTO_MERGE: Setting = setting("spark.databricks.delta.schema.autoMerge.enabled", BOOLEAN, Some("false"));
pub const OPTIMIZE_WRITE: Setting = setting("spark.databricks.delta.optimizeWrite.enabled", BOOLEAN, None);
pub const AUTO_COMPACT: Setting = setting("spark.databricks.delta.autoCompact.enabled", BOOLEAN, None);
pub const AUTO_COMPACT_FILES: Setting =
    setting("spark.databricks.delta.autoCompact.minNumFiles", Accepts::Count, Some("50"));
pub const AUTO_COMPACT_SIZE: Setting =
    setting("spark.databricks.delta.autoCompact.maxFileSize", Accepts::Size, Some("134217728"));
pub const WRITE_CHECKSUM: Setting = setting("spark.databricks.delta.writeChecksumFile.enabled", BOOLEAN, Some("true"));
pub const OVERWRITE_MODE: Setting =
    setting("spark.sql.sources.partitionOverwriteMode", Accepts::OneOf(&["static", "dynamic"]), Some("static"));
pub const TIME_ZONE: Setting = setting("spark.sql.session.timeZone", Accepts::Zone, Some("UTC"));
pub const TXN_APP_ID: Setting = setting("spark.databricks.delta.write.txnAppId", Accepts::Text, None);
pub const TXN_VERSION: Setting = setting("spark.databricks.delta.write.txnVersion", Accepts::Count, None);
pub const TXN_AUTO_RESET: Setting =
    setting("spark.databricks.delta.write.txnVersion.autoReset.enabled", BOOLEAN, Some("false"));
pub const RETENTION_CHECK: Setting =
    setting("spark.databricks.delta.retentionDurationCheck.enabled", BOOLEAN, Some("true"));
pub const USER_METADATA: Setting = setting("spark.databricks.delta.commitInfo.userMetadata", Accepts::Text, None);
pub const BROADCAST_SIZE: Setting = setting("spark.sql.autoBroadcastJoinThreshold", Accepts::Limit, Some("10485760"));
pub const JOIN_TASK_SIZE: Setting =
    setting("spark.sql.adaptive.advisoryPartitionSizeInBytes", Accepts::Size, Some("67108864"));
pub const SHUFFLE_PARTITIONS: Setting = setting("spark.sql.shuffle.partitions", Accepts::Count, None);
pub const EXPLAIN_JOINS: Setting = setting("dredge.explainJoins", BOOLEAN, Some("false"));

const ALL: &[Setting] = &[
    TARGET_SIZE,
    TASK_SIZE,
    CONFLICT_RETRIES,
    CSV_HEADER,
    DELTA_ENCODING,
    CODEC,
    AUTO_MERGE,
    OPTIMIZE_WRITE,
    AUTO_COMPACT,
    AUTO_COMPACT_FILES,
    AUTO_COMPACT_SIZE,
    WRITE_CHECKSUM,
    OVERWRITE_MODE,
    TIME_ZONE,
    TXN_APP_ID,
    TXN_VERSION,
    TXN_AUTO_RESET,
    RETENTION_CHECK,
    USER_METADATA,
    BROADCAST_SIZE,
    JOIN_TASK_SIZE,
    SHUFFLE_PARTITIONS,
    EXPLAIN_JOINS,
    // Spark scripts often carry these. They are accepted at the values that dredge behaves by.
    setting("spark.sql.ansi.enabled", Accepts::OneOf(&["true"]), Some("true")),
    setting("spark.sql.caseSensitive", Accepts::OneOf(&["false"]), Some("false")),
    setting("spark.sql.sources.default", Accepts::OneOf(&["delta"]), Some("delta")),
];

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Settings(BTreeMap<String, String>);

impl Setting {
    pub fn named(name: &str) -> Result<&'static Self> {
        let names = |setting: &'static Self| [&setting.name].into_iter().chain(setting.aliases).copied();
        ALL.iter().find(|setting| names(setting).any(|known| known.eq_ignore_ascii_case(name))).ok_or_else(|| {
            let hint = suggestion(name, ALL.iter().flat_map(names));
            Error::new(Kind::Request, format!("there is no setting `{name}`.{hint} SET alone lists the settings."))
        })
    }

    fn checked(&self, value: &str) -> Result<String> {
        match self.accepts {
            Accepts::Limit if value == "-1" => Ok(value.into()),
            Accepts::Size | Accepts::Limit => parse_size(value).map(|size| size.to_string()),
            Accepts::Count if value.parse::<i64>().is_ok_and(|count| count >= 0) => Ok(value.into()),
            Accepts::Count => fail!(Request, "'{value}' is not a whole number"),
            Accepts::Text => Ok(value.into()),
            Accepts::Zone if value.parse::<arrow::array::timezone::Tz>().is_ok() => Ok(value.into()),
            Accepts::Zone => fail!(Request, "'{value}' is not a time zone; write one like Europe/Paris or +02:00"),
            Accepts::Codec => compression(value).map(|_| value.to_lowercase()),
            Accepts::OneOf(values) if values.contains(&value.to_lowercase().as_str()) => Ok(value.to_lowercase()),
            Accepts::OneOf(values) => fail!(Request, "'{value}' is not supported; use {}", values.join(" or ")),
        }
    }
}

impl Settings {
    pub fn set(&mut self, name: &str, value: &str) -> Result<()> {
        let setting = Setting::named(name)?;
        self.0.insert(setting.name.into(), setting.checked(value).map_err(|error| error.within(name))?);
        Ok(())
    }

    pub fn reset(&mut self, setting: &Setting) {
        self.0.remove(setting.name);
    }

    pub fn get(&self, setting: &Setting) -> Option<&str> {
        self.0.get(setting.name).map(String::as_str).or(setting.default)
    }

    pub fn number(&self, setting: &Setting) -> Option<u64> {
        self.get(setting)?.parse().ok()
    }

    pub fn is(&self, setting: &Setting, value: &str) -> bool {
        self.get(setting) == Some(value)
    }

    pub fn time_zone(&self) -> &str {
        self.get(&TIME_ZONE).unwrap_or("UTC")
    }

    pub fn all(&self) -> impl Iterator<Item = (&'static str, Option<&str>)> {
        ALL.iter().map(|setting| (setting.name, self.get(setting)))
    }
}

/// The Parquet compression that Spark calls `codec`.
pub fn compression(codec: &str) -> Result<Compression> {
    Ok(match codec.to_lowercase().as_str() {
        "snappy" => Compression::SNAPPY,
        "zstd" => Compression::ZSTD(Default::default()),
        "gzip" => Compression::GZIP(Default::default()),
        "lz4_raw" => Compression::LZ4_RAW,
        "lz4" => Compression::LZ4,
        "none" | "uncompressed" => Compression::UNCOMPRESSED,
        _ => fail!(Request, "'{codec}' is not a compression; use snappy, zstd, gzip, lz4, lz4_raw or uncompressed"),
    })
}

/// " Did you mean `x`?" for the known name nearest to a mistyped one, or nothing.
pub fn suggestion<'a>(wrong: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let distance = |name: &str| strsim::damerau_levenshtein(&name.to_lowercase(), &wrong.to_lowercase());
    match known.into_iter().min_by_key(|name| distance(name)) {
        Some(name) if distance(name) <= wrong.len().div_ceil(3) => format!(" Did you mean `{name}`?"),
        _ => String::new(),
    }
}
