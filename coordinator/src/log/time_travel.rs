//! `TIMESTAMP AS OF`: from a time to a version.

use super::{Snapshot, properties};
use dredge_common::{Result, fail};
use dredge_proto::Version;

fn shown(millis: i64) -> String {
    chrono::DateTime::from_timestamp_millis(millis).map_or_else(|| millis.to_string(), |time| time.to_string())
}

/// The last version committed at or before a time, in milliseconds. As in Delta Spark, a time after
/// the latest commit is refused, because its answer could still change.
pub fn version_at(latest: &Snapshot, time: i64) -> Result<Version> {
    let (log, metadata) = (&latest.log, &latest.definition.metadata);
    let listing = log.list_from(0)?;
    let enabled_at =
        properties::get(metadata, "delta.inCommitTimestampEnablementVersion").and_then(|version| version.parse().ok());
    let stamped_from = if latest.definition.has_commit_timestamps() { enabled_at.unwrap_or(0) } else { Version::MAX };
    let readable = listing.earliest().unwrap_or(0).min(latest.version)..=latest.version;
    let commits: Vec<(Version, i64)> = listing.file_times().filter(|(version, _)| readable.contains(version)).collect();
    let time_of = |&(version, file_time): &(Version, i64)| -> Result<i64> {
        let commit = log.commits((version >= stamped_from).then_some(version)).next().transpose()?;
        Ok(commit.and_then(|commit| commit.info()["inCommitTimestamp"].as_i64()).unwrap_or(file_time))
    };
    let Some((first, last)) = commits.first().zip(commits.last()) else {
        fail!(Request, "{} has no commit times left", log.root)
    };
    let (first_time, last_time) = (time_of(first)?, time_of(last)?);
    if time > last_time {
        fail!(
            Request,
            "{} is after the latest commit of {}, made at {}; use VERSION AS OF {}",
            shown(time),
            log.root,
            shown(last_time),
            last.0
        );
    }
    // Copying a table resets its file times, so they count only before the first stamped commit.
    let stamped = commits.partition_point(|(version, _)| *version < stamped_from);
    let (mut low, mut high) = match commits.get(stamped).map(time_of).transpose()? {
        Some(start) if start <= time => (stamped, commits.len()),
        _ if time < first_time => fail!(
            Request,
            "{} is before the earliest version of {}, made at {}",
            shown(time),
            log.root,
            shown(first_time)
        ),
        _ => (0, stamped),
    };
    while high - low > 1 {
        let middle = low.midpoint(high);
        (low, high) = if time_of(&commits[middle])? <= time { (middle, high) } else { (low, middle) };
    }
    Ok(commits[low].0)
}
