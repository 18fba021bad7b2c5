//! Java's regular expressions, on the `regex` crate. What that cannot do is refused.

use dredge_common::{Error, Kind, Result, fail};
use regex::{CaptureLocations, Regex};
use std::ops::Range;

/// Starts the names of the groups that stand for `$`.
const LINE_END: &str = "__end";

const CLASSES: [(&str, &str); 14] = [
    ("Lower", "a-z"),
    ("Upper", "A-Z"),
    ("Alpha", "a-zA-Z"),
    ("Digit", "0-9"),
    ("Alnum", "a-zA-Z0-9"),
    ("Punct", "[:punct:]"),
    ("Graph", "[:graph:]"),
    ("Print", "[:print:]"),
    ("Blank", "[:blank:]"),
    ("Cntrl", "[:cntrl:]"),
    ("XDigit", "[:xdigit:]"),
    ("Space", "[:space:]"),
    ("ASCII", "[:ascii:]"),
    ("IsAlphabetic", r"\p{Alphabetic}"),
];

fn literal(c: char) -> String {
    format!(r"\x{{{:x}}}", u32::from(c))
}

/// What follows a backslash, and the text after it.
fn escape(text: &str) -> Option<(String, &str)> {
    let letter = text.chars().next()?;
    let rest = &text[letter.len_utf8()..];
    let class = |members: &str| format!("[{}{members}]", if letter.is_uppercase() { "^" } else { "" });
    let translated = match letter {
        'd' | 'D' => class("0-9"),
        'w' | 'W' => class("0-9A-Za-z_"),
        's' | 'S' => class("[:space:]"),
        'h' | 'H' => class(r"\t\p{Zs}\x{180e}"),
        'v' | 'V' => class(r"\n-\r\x{85}\x{2028}\x{2029}"),
        'R' => r"(?:\r\n|[\n-\r\x{85}\x{2028}\x{2029}])".into(),
        'e' => literal('\u{1b}'),
        'Q' => {
            let (quoted, rest) = rest.split_once(r"\E").unwrap_or((rest, ""));
            return Some((quoted.chars().map(literal).collect(), rest));
        }
        'p' | 'P' if let Some((name, rest)) = rest.strip_prefix('{').and_then(|rest| rest.split_once('}')) => {
            let known = CLASSES.iter().find(|(known, _)| *known == name).map(|(_, members)| members.to_string());
            return Some((class(&known.unwrap_or(format!(r"\p{{{}}}", name.trim_start_matches("Is")))), rest));
        }
        _ if letter.is_ascii_alphanumeric() => format!(r"\{letter}"),
        _ => literal(letter),
    };
    Some((translated, rest))
}

/// In Java `$` also matches before a last line end. With `line_ends`, a named group takes that line end.
fn translate(java: &str, line_ends: bool) -> Result<String> {
    let flags: String = java
        .split("(?")
        .skip(1)
        .flat_map(|rest| rest.chars().take_while(|c| c.is_ascii_alphabetic() || *c == '-'))
        .collect();
    let is_global = |flag: char| {
        java.starts_with("(?")
            && java[2..].split(')').next().is_some_and(|own| own.contains(flag) && own.chars().all(char::is_alphabetic))
    };
    if let Some(flag) = flags.chars().find(|flag| "Ud".contains(*flag) || ("sm".contains(*flag) && !is_global(*flag))) {
        fail!(Request, "the flag {flag} is not supported at its place in the pattern '{java}'");
    }
    let (mut pattern, mut rest, mut depth, mut repeats) = (String::new(), java, 0, false);
    while let Some(c) = rest.chars().next() {
        rest = &rest[c.len_utf8()..];
        let follows_repeat =
            std::mem::replace(&mut repeats, depth == 0 && "*+?}".contains(c) && !pattern.ends_with('('));
        match c {
            '\\' if let Some((escaped, after)) = escape(rest) => {
                pattern += &escaped;
                rest = after;
            }
            '+' if follows_repeat => {
                fail!(Request, "the pattern '{java}' has a possessive quantifier, which is not supported")
            }
            '.' if depth == 0 && !is_global('s') => pattern += r"[^\n\r\x{85}\x{2028}\x{2029}]",
            '$' if depth == 0 && is_global('m') => pattern += "(?R:$)",
            '$' if depth == 0 && line_ends => pattern += &format!(r"(?:(?<{LINE_END}{}>\r\n|\n|\r)?\z)", rest.len()),
            ':' | '~' if depth > 0 => pattern += &literal(c),
            ']' if depth > 0 && (pattern.ends_with('[') || pattern.ends_with("[^")) => pattern += &literal(c),
            _ => {
                depth += i32::from(c == '[') - i32::from(c == ']' && depth > 0);
                pattern.push(c);
            }
        }
    }
    Ok(pattern)
}

struct Compiled {
    regex: Regex,
    found: CaptureLocations,
    /// The places of Java's groups, and of those for `$`.
    groups: Vec<usize>,
    ends: Vec<usize>,
}

pub struct Pattern {
    pub java: String,
    plain: Compiled,
    /// For a text with a line end at its end, if that matters.
    for_lines: Option<Compiled>,
}

fn compile(java: &str, pattern: &str) -> Result<Compiled> {
    let regex = Regex::new(pattern).map_err(|error| {
        let cause = error.to_string().lines().last().unwrap_or_default().replace("error: ", "");
        Error::new(Kind::Request, format!("the pattern '{java}' cannot be used: {cause}"))
    })?;
    let names: Vec<_> = regex.capture_names().collect();
    let (ends, groups) = (0..names.len()).partition(|at| names[*at].is_some_and(|name| name.starts_with(LINE_END)));
    Ok(Compiled { found: regex.capture_locations(), regex, groups, ends })
}

impl Pattern {
    pub fn new(java: &str) -> Result<Self> {
        let (plain, for_lines) = (translate(java, false)?, translate(java, true)?);
        let for_lines = (for_lines != plain).then(|| compile(java, &for_lines)).transpose()?;
        Ok(Self { java: java.into(), plain: compile(java, &plain)?, for_lines })
    }

    /// The number of a group, which is given by its number or its name.
    pub fn group(&self, wanted: Result<i64, &str>) -> Result<usize> {
        let found = match wanted {
            Ok(number) => usize::try_from(number).ok().filter(|number| *number < self.plain.groups.len()),
            Err(name) => self.plain.regex.capture_names().position(|own| own == Some(name)),
        };
        found.ok_or_else(|| {
            let wanted = wanted.map_or_else(String::from, |number| number.to_string());
            Error::new(Kind::Data, format!("the pattern '{}' has no group {wanted}", self.java))
        })
    }

    fn compiled(&mut self, text: &str) -> &mut Compiled {
        self.for_lines.as_mut().filter(|_| text.ends_with(['\n', '\r'])).unwrap_or(&mut self.plain)
    }

    pub fn is_match(&mut self, text: &str) -> bool {
        self.compiled(text).regex.is_match(text)
    }

    /// Shows each match to `take`, until it says to stop. It may look at groups only `with_groups`.
    pub fn each<'a>(
        &mut self,
        text: &'a str,
        with_groups: bool,
        mut take: impl FnMut(Range<usize>, &dyn Fn(usize) -> &'a str) -> bool,
    ) {
        let Compiled { regex, found, groups, ends } = self.compiled(text);
        let mut start = 0;
        while start <= text.len() {
            let next = match with_groups || !ends.is_empty() {
                true => regex.captures_read_at(found, text, start),
                false => regex.find_at(text, start),
            };
            let Some(next) = next else { return };
            let end = ends.iter().find_map(|group| found.get(*group)).map_or(next.end(), |(start, _)| start);
            let group = |number: usize| match number {
                0 => &text[next.start()..end],
                _ => found.get(groups[number]).map_or("", |(from, to)| &text[from.min(end)..to.min(end)]),
            };
            if !take(next.start()..end, &group) {
                return;
            }
            start = if end > next.start() { end } else { end + text[end..].chars().next().map_or(1, char::len_utf8) };
        }
    }
}
