//! Java's patterns, which Spark uses, in the syntax of `chrono` and `regex`.

use dredge_common::{Result, fail};

/// `yyyy-MM-dd` as `%Y-%m-%d`. A letter with no exact counterpart is refused.
pub fn time(java: &str) -> Result<String> {
    let mut pattern = String::new();
    for (index, piece) in java.split('\'').enumerate() {
        if index % 2 == 1 {
            pattern += &if piece.is_empty() { "'".into() } else { piece.replace('%', "%%") };
            continue;
        }
        let letters: Vec<char> = piece.chars().collect();
        for run in letters.chunk_by(|a, b| a == b).map(String::from_iter) {
            pattern += match run.as_str() {
                "yyyy" => "%Y",
                "MM" => "%m",
                "M" => "%-m",
                "MMM" => "%b",
                "MMMM" => "%B",
                "dd" => "%d",
                "d" => "%-d",
                "DDD" => "%j",
                "E" | "EE" | "EEE" => "%a",
                "EEEE" => "%A",
                "HH" => "%H",
                "H" => "%-H",
                "hh" => "%I",
                "h" => "%-I",
                "a" => "%p",
                "mm" => "%M",
                "ss" => "%S",
                "SSS" => "%3f",
                "SSSSSS" => "%6f",
                "xxx" => "%:z",
                "Z" | "xx" => "%z",
                other if other.starts_with(|c: char| c.is_ascii_alphabetic() || "%[]".contains(c)) => {
                    fail!(Request, "'{other}' in the pattern '{java}' is not supported")
                }
                other => other,
            };
        }
    }
    Ok(pattern)
}

/// In Java a group's number ends at its last digit, and a backslash escapes.
pub fn replacement(java: &str) -> Result<String> {
    let (mut text, mut letters) = (String::new(), java.chars());
    while let Some(letter) = letters.next() {
        match (letter, if "\\$".contains(letter) { letters.next() } else { Some(letter) }) {
            ('$', Some(group))
                if group.is_ascii_digit() && !letters.as_str().starts_with(|c: char| c.is_ascii_digit()) =>
            {
                text += &format!("${{{group}}}")
            }
            ('$', _) | (_, None | Some('\\')) => {
                fail!(Request, "the replacement '{java}' is not supported: use $1 to $9, and no literal backslash")
            }
            (_, Some('$')) => text += "$$",
            (_, Some(plain)) => text.push(plain),
        }
    }
    Ok(text)
}
