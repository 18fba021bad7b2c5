//! YAML whose every value knows its line, so that a mistake can be shown where it was made.

use dredge_common::settings::suggestion;
use dredge_common::{Error, Kind, Result};
use marked_yaml::types::MarkedScalarNode;
use marked_yaml::{LoadError, LoaderOptions, Node, Span};

/// A scalar, and where it starts.
#[derive(Debug, Clone)]
pub struct Text {
    pub value: String,
    pub line: usize,
    column: usize,
}

impl From<&MarkedScalarNode> for Text {
    fn from(node: &MarkedScalarNode) -> Self {
        let column = node.span().start().map_or(1, |start| start.column());
        Self { value: node.as_str().into(), line: line_of(node.span()), column }
    }
}

fn line_of(span: &Span) -> usize {
    span.start().map_or(1, |start| start.line())
}

/// The entries of a mapping, in the file's order.
pub struct Entries<'a>(pub Vec<(Text, &'a Node)>);

impl<'a> Entries<'a> {
    pub fn get(&self, key: &str) -> Option<(&Text, &'a Node)> {
        self.0.iter().find(|(name, _)| name.value == key).map(|(name, node)| (name, *node))
    }
}

#[derive(Debug)]
pub struct Document {
    pub name: String,
    text: String,
}

impl Document {
    pub fn new(name: &str, text: &str) -> Self {
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
        Self { name: name.into(), text }
    }

    pub fn parse(&self) -> Result<Node> {
        let options = LoaderOptions::default().error_on_duplicate_keys(true);
        marked_yaml::parse_yaml_with_options(0, &self.text, options).map_err(|error| match error {
            LoadError::ScanError(at, cause) => self.error(
                at.line(),
                format!("this is not YAML: {}. Indent with spaces, and quote text that holds `: `", cause.info()),
            ),
            LoadError::DuplicateKey(keys) => self.error(
                line_of(keys.key.span()),
                format!("`{}` is given twice, first on line {}", keys.key.as_str(), line_of(keys.prev_key.span())),
            ),
            LoadError::UnexpectedAnchor(at) | LoadError::UnexpectedTag(at) => {
                self.error(at.line(), "anchors and tags are not supported; quote text that starts with & or !")
            }
            LoadError::MappingKeyMustBeScalar(at) => self.error(at.line(), "a key must be a plain name"),
            LoadError::TopLevelMustBeMapping(at) | LoadError::TopLevelMustBeSequence(at) => {
                self.error(at.line(), "a pipeline is a mapping with the key `tables`")
            }
        })
    }

    pub fn error(&self, line: usize, message: impl std::fmt::Display) -> Error {
        self.placed(line, Error::new(Kind::Request, message))
    }

    pub fn placed(&self, line: usize, error: Error) -> Error {
        error.within(format!("{}, line {line}", self.name))
    }

    /// Gives an error in some SQL its line in the file, in place of its line in the SQL.
    pub fn placed_in_sql(&self, sql: &Text, mut error: Error) -> Error {
        let place = error.message.rmatch_indices(" (line ").find_map(|(start, opening)| {
            let (numbers, _) = error.message[start + opening.len()..].split_once(")\n")?;
            let (line, column) = numbers.split_once(", column ")?;
            Some((start..start + opening.len() + numbers.len() + 1, line.parse().ok()?, column.parse().ok()?))
        });
        let Some((words, line, column)) = place else { return self.placed(sql.line, error) };
        error.message.replace_range(words, "");
        self.placed(self.line_within(sql, line, column), error)
    }

    /// YAML folds, indents and quotes a scalar, but keeps its letters and digits, so those are counted.
    pub fn line_within(&self, scalar: &Text, line: usize, column: usize) -> usize {
        let count = |text: &str, skip, take| text.chars().skip(skip).take(take).filter(|c| c.is_alphanumeric()).count();
        let own = scalar.value.lines().zip(1..=line);
        let mut ahead: usize =
            own.map(|(text, at)| count(text, 0, if at == line { column.saturating_sub(1) } else { usize::MAX })).sum();
        let mut found = scalar.line;
        let mut left = count(&scalar.value, 0, usize::MAX);
        for (text, at) in self.text.lines().zip(1..).skip(scalar.line.saturating_sub(1)) {
            let here = count(text, if at == scalar.line { scalar.column.saturating_sub(1) } else { 0 }, usize::MAX);
            found = at;
            if ahead < here || left <= here {
                break;
            }
            (ahead, left) = (ahead - here, left - here);
        }
        found
    }

    /// The entries of `what`, whatever their keys.
    pub fn entries<'a>(&self, what: &Text, node: &'a Node) -> Result<Entries<'a>> {
        match node.as_mapping() {
            Some(mapping) => Ok(Entries(mapping.iter().map(|(key, value)| (key.into(), value)).collect())),
            None => Err(self.error(what.line, format!("`{}` takes keys with values, as in `key: value`", what.value))),
        }
    }

    /// The entries of a mapping that may have only these keys.
    pub fn known_entries<'a>(&self, what: &Text, node: &'a Node, keys: &[&str]) -> Result<Entries<'a>> {
        let entries = self.entries(what, node)?;
        let Some((key, value)) = entries.0.iter().find(|(key, _)| !keys.contains(&key.value.as_str())) else {
            return Ok(entries);
        };
        let hint = match suggestion(&key.value, keys.iter().copied()) {
            none if none.is_empty() && self.text(key, value).is_err() && value.as_scalar().is_some() => {
                " Within { }, quote a value that holds a comma.".into()
            }
            hint => hint,
        };
        let message = format!("`{}` has no key `{}`.{hint} The keys are: {}", what.value, key.value, keys.join(", "));
        Err(self.error(key.line, message))
    }

    pub fn text(&self, key: &Text, node: &Node) -> Result<Text> {
        match node.as_scalar() {
            Some(scalar) if !["", "~"].contains(&scalar.trim()) => Ok(scalar.into()),
            Some(_) => Err(self.error(key.line, format!("`{}` has no value", key.value))),
            None => Err(self.error(key.line, format!("`{}` takes one value, not a list or a mapping", key.value))),
        }
    }

    pub fn optional(&self, entries: &Entries, key: &str) -> Result<Option<Text>> {
        entries.get(key).map(|(key, node)| self.text(key, node)).transpose()
    }

    pub fn required(&self, what: &Text, entries: &Entries, key: &str) -> Result<Text> {
        self.optional(entries, key)?.ok_or_else(|| self.error(what.line, format!("`{}` needs `{key}`", what.value)))
    }

    /// `[a, b]` or `a, b`.
    pub fn names(&self, entries: &Entries, key: &str) -> Result<Vec<Text>> {
        let Some((key, node)) = entries.get(key) else { return Ok(Vec::new()) };
        if let Some(items) = node.as_sequence() {
            return items.iter().map(|item| self.text(key, item)).collect();
        }
        let all = self.text(key, node)?;
        Ok(all.value.split(',').map(|name| Text { value: name.trim().into(), ..all.clone() }).collect())
    }
}

/// Stands for the key of a value that has none: the whole file, or an item of a list.
pub fn label(name: &str, node: &Node) -> Text {
    Text { value: name.into(), line: line_of(node.span()), column: 1 }
}
