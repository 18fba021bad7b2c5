//! Sizes and durations, as people write them.

use crate::{Result, fail};
use std::time::Duration;

/// Reads `268435456`, `256mb` or `256MiB`. As in Spark, every unit is a power of 1024.
pub fn parse_size(text: &str) -> Result<u64> {
    let lower = text.trim().to_lowercase();
    let (number, unit) = lower.split_at(lower.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(lower.len()));
    let power = match unit.trim() {
        "" | "b" => Some(0),
        "k" | "kb" | "ki" | "kib" => Some(1),
        "m" | "mb" | "mi" | "mib" => Some(2),
        "g" | "gb" | "gi" | "gib" => Some(3),
        "t" | "tb" | "ti" | "tib" => Some(4),
        _ => None,
    };
    match number.parse::<f64>().ok().zip(power).map(|(number, power)| number * 1024f64.powi(power)) {
        Some(bytes) if (1.0..2f64.powi(60)).contains(&bytes) => Ok(bytes as u64),
        _ => fail!(Request, "'{text}' is not a size; write one like 268435456, 256mb or 256MiB"),
    }
}

pub fn show_size(bytes: u64) -> String {
    let power = (bytes.max(1).ilog2() / 10).min(4);
    match power {
        0 => format!("{bytes} B"),
        _ => format!(
            "{:.1} {}",
            bytes as f64 / 1024f64.powi(power as i32),
            ["KiB", "MiB", "GiB", "TiB"][power as usize - 1]
        ),
    }
}

/// Reads a flag's `500ms`, `90s`, `30min` or `2h`. A bare number counts seconds.
pub fn parse_time(text: &str) -> Result<Duration> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let seconds = match unit.to_lowercase().as_str() {
        "ms" => Some(0.001),
        "" | "s" | "sec" | "second" | "seconds" => Some(1.0),
        "m" | "min" | "minute" | "minutes" => Some(60.0),
        "h" | "hour" | "hours" => Some(3600.0),
        _ => None,
    };
    let total = number.trim().parse::<f64>().ok().zip(seconds).map(|(count, seconds)| count * seconds);
    match total.and_then(|total| Duration::try_from_secs_f64(total).ok()) {
        Some(time) => Ok(time),
        None => fail!(Request, "'{text}' is not a time; write one like 500ms, 90s, 30min or 2h"),
    }
}

/// Reads a table property such as `interval 1 week` or `2 days 12 hours`.
pub fn parse_interval(text: &str) -> Result<Duration> {
    let lower = text.to_lowercase();
    let words: Vec<&str> = lower.split_whitespace().skip_while(|word| *word == "interval").collect();
    let term = |pair: &[&str]| {
        let unit = match pair.get(1)?.trim_end_matches('s') {
            "week" => Duration::from_secs(7 * 86_400),
            "day" => Duration::from_secs(86_400),
            "hour" => Duration::from_secs(3_600),
            "minute" => Duration::from_secs(60),
            "second" => Duration::from_secs(1),
            "millisecond" => Duration::from_millis(1),
            "microsecond" => Duration::from_micros(1),
            _ => return None,
        };
        unit.checked_mul(pair[0].parse().ok()?)
    };
    match words.chunks(2).map(term).sum() {
        Some(total) if !words.is_empty() => Ok(total),
        _ => fail!(Request, "'{text}' is not an interval; write one like 'interval 7 days'"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes() {
        for text in ["268435456", "256mb", "256MiB", "0.25 G"] {
            assert_eq!(parse_size(text).unwrap(), 256 << 20);
        }
        for text in ["", "0", "-1", "mb", "1 parsec", "99999999999tb"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn times() {
        for text in ["90", "90s", "90000ms", "1.5m", "1.5 min", "0.025h"] {
            assert_eq!(parse_time(text).unwrap().as_millis(), 90_000, "{text}");
        }
        for text in ["", "-1s", "s", "1 fortnight", "99999999999999999999999h"] {
            assert!(parse_time(text).is_err(), "{text}");
        }
    }

    #[test]
    fn intervals() {
        assert_eq!(parse_interval("INTERVAL 1 day 2 hours").unwrap().as_secs(), 93_600);
        assert!(parse_interval("interval 1 month").is_err());
        assert!(parse_interval("interval").is_err());
    }
}
