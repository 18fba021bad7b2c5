//! The tokens of one statement, and the way back from them to what the user wrote.

use super::dialect::Spark;
use datafusion::sql::sqlparser::ast::{Ident, With};
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::{Location, Span, Token, TokenWithSpan, Tokenizer};
use dredge_common::{Error, Kind, Result};
use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::rc::Rc;

/// Keywords of other dialects, which in Spark are plain names.
const FOREIGN_KEYWORDS: [Keyword; 7] = [
    Keyword::TOP,
    Keyword::LAMBDA,
    Keyword::RETURNING,
    Keyword::PREWHERE,
    Keyword::SETTINGS,
    Keyword::CONNECT,
    Keyword::LOCALTIME,
];

#[derive(Debug, Default)]
pub struct Source {
    script: Rc<Script>,
    /// Without white space, and with every name in lower case.
    tokens: Vec<TokenWithSpan>,
    /// The names that were not written in lower case.
    spellings: BTreeMap<Location, String>,
    /// The WITH before a statement that writes, once it is parsed. Every query in the statement sees its tables.
    pub(super) shared_tables: OnceCell<With>,
}

#[derive(Debug, Default)]
struct Script {
    text: String,
    line_starts: Vec<usize>,
}

/// A name, as SQL that means exactly it.
pub fn quote(name: &str) -> String {
    format!("`{}`", name.replace('`', "``"))
}

/// Cuts a script at its semicolons.
pub fn split(text: &str) -> Result<Vec<Source>> {
    let text = text.trim_start_matches('\u{feff}');
    // Where lines end in a lone CR, a comment would otherwise never end.
    let text = &if text.contains('\n') { text.into() } else { text.replace('\r', "\n") };
    let line_starts = std::iter::once(0).chain(text.match_indices('\n').map(|(at, _)| at + 1)).collect();
    let script = Rc::new(Script { text: text.into(), line_starts });
    let empty = || Source { script: script.clone(), ..Source::default() };
    let tokens = Tokenizer::new(&Spark, text).with_unescape(false).tokenize_with_location();
    let mut sources = vec![empty()];
    for token in tokens.map_err(|error| empty().error_at(error.location, error.message))? {
        match (&token.token, sources.last_mut()) {
            (Token::Whitespace(_), _) | (_, None) => {}
            (Token::SemiColon, _) => sources.push(empty()),
            (_, Some(source)) => source.push(token),
        }
    }
    sources.retain(|source| !source.tokens.is_empty());
    Ok(sources)
}

/// Reads `uD83D\uDE00`.
fn surrogate_pair(text: &str) -> Option<char> {
    let unit = |digits: &str| u16::from_str_radix(digits, 16).ok();
    char::decode_utf16([unit(text.get(1..5)?)?, unit(text.get(5..11)?.strip_prefix("\\u")?)?]).next()?.ok()
}

/// The value of a string literal, by Spark's rules.
fn unescaped(raw: &str, quote: char) -> String {
    let mut text = String::new();
    let mut rest = raw;
    while let Some(c) = rest.chars().next() {
        rest = &rest[c.len_utf8()..];
        if c != '\\' {
            rest = rest.strip_prefix(quote).filter(|_| c == quote).unwrap_or(rest);
            text.push(c);
            continue;
        }
        let coded = |skip: usize, digits: usize, radix: u32| {
            let code = rest.get(skip..skip + digits).filter(|code| code.chars().all(|c| c.is_digit(radix)))?;
            Some((char::from_u32(u32::from_str_radix(code, radix).ok()?)?, skip + digits))
        };
        let Some(next) = rest.chars().next() else { break };
        let (value, length) = match next {
            'u' => coded(1, 4, 16).or_else(|| surrogate_pair(rest).map(|c| (c, 11))),
            'U' => coded(1, 8, 16),
            '0' | '1' => coded(0, 3, 8).or((next == '0').then_some(('\0', 1))),
            'b' => Some(('\u{8}', 1)),
            'n' => Some(('\n', 1)),
            'r' => Some(('\r', 1)),
            't' => Some(('\t', 1)),
            'Z' => Some(('\u{1a}', 1)),
            // These keep their backslash, for LIKE.
            '%' | '_' => Some(('\\', 0)),
            _ => None,
        }
        .unwrap_or((next, next.len_utf8()));
        text.push(value);
        rest = &rest[length..];
    }
    text
}

impl Source {
    /// A lone statement or expression, such as a constraint's.
    pub fn single(text: &str) -> Result<Self> {
        let mut sources = split(text)?;
        match sources.pop() {
            Some(source) if sources.is_empty() => Ok(source),
            _ => Err(Error::new(Kind::Request, format!("'{text}' is not one expression"))),
        }
    }

    fn push(&mut self, TokenWithSpan { token, span }: TokenWithSpan) {
        let touching = self.tokens.last().filter(|last| last.span.end == span.start).map(|last| last.token.clone());
        let token = match (touching, token) {
            // A number's suffix gives its type.
            (Some(Token::Number(number, false)), Token::Word(word))
                if let Some(kind) = suffix_type(&word.value, &number) =>
            {
                let start = self.tokens.pop().map_or(span.start, |number| number.span.start);
                let cast = format!("CAST('{number}' AS {kind})");
                let tokens = Tokenizer::new(&Spark, &cast)
                    .tokenize()
                    .unwrap_or_default()
                    .into_iter()
                    .filter(|token| !matches!(token, Token::Whitespace(_)));
                return self.tokens.extend(tokens.map(|token| TokenWithSpan::new(token, Span::new(start, span.end))));
            }
            // A name may start with digits.
            (Some(Token::Number(number, _)), Token::Word(word))
                if word.quote_style.is_none() && !number.contains('.') =>
            {
                let start = self.tokens.pop().map_or(span.start, |number| number.span.start);
                let name = Token::make_word(&self.script.text[self.offset(start)..self.offset(span.end)], None);
                return self.push(TokenWithSpan::new(name, Span::new(start, span.end)));
            }
            (Some(Token::Word(word)), Token::SingleQuotedString(raw) | Token::DoubleQuotedString(raw))
                if word.value == "r" && word.quote_style.is_none() =>
            {
                self.tokens.pop();
                Token::SingleQuotedString(raw)
            }
            (_, Token::SingleQuotedString(raw)) => Token::SingleQuotedString(unescaped(&raw, '\'')),
            (_, Token::DoubleQuotedString(raw)) => Token::SingleQuotedString(unescaped(&raw, '"')),
            (_, Token::Word(mut word)) => {
                let spelled = word.value.replace("``", "`");
                word.value = spelled.to_lowercase();
                // `trim(LEADING FROM s)` takes off spaces.
                if word.keyword == Keyword::FROM
                    && let [.., open, side] = &self.tokens[..]
                    && open.token == Token::LParen
                    && matches!(&side.token, Token::Word(side) if matches!(side.keyword, Keyword::BOTH | Keyword::LEADING | Keyword::TRAILING))
                {
                    self.tokens.push(TokenWithSpan::new(Token::SingleQuotedString(" ".into()), span));
                }
                if FOREIGN_KEYWORDS.contains(&word.keyword) {
                    word.keyword = Keyword::NoKeyword;
                }
                if spelled != word.value {
                    self.spellings.insert(span.start, spelled);
                }
                Token::Word(word)
            }
            (_, token) => token,
        };
        match (self.tokens.last_mut(), token) {
            // Strings side by side are one.
            (
                Some(TokenWithSpan { token: Token::SingleQuotedString(head), span: whole }),
                Token::SingleQuotedString(tail),
            ) => {
                *head += &tail;
                whole.end = span.end;
            }
            (_, token) => self.tokens.push(TokenWithSpan::new(token, span)),
        }
    }

    pub(super) fn parser(&self) -> Parser<'static> {
        Parser::new(&Spark).with_recursion_limit(200).with_tokens_with_locations(self.tokens.clone())
    }

    pub fn spelled(&self, name: &Ident) -> String {
        self.spellings
            .get(&name.span.start)
            .filter(|spelled| spelled.to_lowercase() == name.value)
            .unwrap_or(&name.value)
            .clone()
    }

    /// The names after `:` or `.`, in lower case and as they are spelled.
    pub fn names_in_paths(&self) -> impl Iterator<Item = (&str, &str)> {
        self.tokens.windows(2).filter_map(|pair| match (&pair[0].token, &pair[1].token) {
            (Token::Colon | Token::Period, Token::Word(word)) => {
                Some((word.value.as_str(), self.spellings.get(&pair[1].span.start).unwrap_or(&word.value).as_str()))
            }
            _ => None,
        })
    }

    /// The letter case of such a name. The parser keeps no place for the names in `v:a.b`.
    pub fn spelled_in_path(&self, name: &str) -> Result<String> {
        let mut spellings = self.names_in_paths().filter(|(own, _)| *own == name).map(|(_, spelled)| spelled);
        let first = spellings.next().unwrap_or(name);
        match spellings.all(|other| other == first) {
            true => Ok(first.into()),
            false => {
                Err(self.error_about(name, format!("`{name}` is spelled in several ways; write ['{first}'] in a path")))
            }
        }
    }

    /// Every name and keyword, in lower case.
    pub fn words(&self) -> impl Iterator<Item = String> {
        self.tokens
            .iter()
            .filter_map(|token| if let Token::Word(word) = &token.token { Some(word.value.clone()) } else { None })
    }

    /// The same for any layout, comments and letter case, except in quoted names, which may be paths.
    pub fn canonical(&self) -> String {
        let word = |token: &TokenWithSpan| match &token.token {
            Token::Word(word) if word.quote_style.is_some() => {
                quote(self.spellings.get(&token.span.start).unwrap_or(&word.value))
            }
            Token::SingleQuotedString(text) => serde_json::Value::from(text.as_str()).to_string(),
            other => other.to_string(),
        };
        self.tokens.iter().map(word).collect::<Vec<_>>().join(" ")
    }

    fn offset(&self, at: Location) -> usize {
        let Script { text, line_starts } = &*self.script;
        let start = line_starts.get((at.line as usize).saturating_sub(1)).copied().unwrap_or(text.len());
        text[start..]
            .char_indices()
            .nth((at.column as usize).saturating_sub(1))
            .map_or(text.len(), |(offset, _)| start + offset)
    }

    /// What the user wrote for some of the tokens.
    pub(super) fn text(&self, tokens: std::ops::Range<usize>) -> &str {
        match &self.tokens[tokens.start.min(self.tokens.len())..tokens.end.min(self.tokens.len())] {
            [] => "",
            some => &self.script.text[self.offset(some[0].span.start)..self.offset(some[some.len() - 1].span.end)],
        }
    }

    /// What the user wrote after a token, comments included.
    pub fn text_after(&self, token: Span) -> &str {
        let is_ours = self.tokens.iter().any(|own| own.span == token);
        if is_ours { &self.script.text[self.offset(token.end)..] } else { "" }
    }

    /// Shows the line, with a caret under the place.
    pub fn error_at(&self, at: Location, message: impl std::fmt::Display) -> Error {
        const CONTEXT: usize = 60;
        let at = if at.line == 0 { self.tokens.last().map_or(at, |last| last.span.end) } else { at };
        let line = self.script.text.lines().nth((at.line as usize).saturating_sub(1)).unwrap_or_default();
        let before = (at.column as usize).saturating_sub(1);
        let skipped = before.saturating_sub(CONTEXT);
        let shown: String =
            line.chars().skip(skipped).take(2 * CONTEXT).map(|c| if c.is_control() { ' ' } else { c }).collect();
        let caret = " ".repeat(before - skipped);
        Error::new(Kind::Request, format!("{message} (line {}, column {})\n  {shown}\n  {caret}^", at.line, at.column))
    }

    /// Points at the first use of a name, if it is written anywhere.
    pub fn error_about(&self, name: &str, message: impl std::fmt::Display) -> Error {
        match self.tokens.iter().find(|token| matches!(&token.token, Token::Word(word) if word.value == name)) {
            Some(token) => self.error_at(token.span.start, message),
            None => Error::new(Kind::Request, message),
        }
    }

    pub(super) fn syntax_error(&self, error: ParserError) -> Error {
        let (ParserError::ParserError(message) | ParserError::TokenizerError(message)) = error else {
            return Error::new(Kind::Request, "the statement is nested too deeply");
        };
        let placed = message.rsplit_once(" at Line: ").and_then(|(message, place)| {
            let (line, column) = place.split_once(", Column: ")?;
            Some((message, Location::new(line.parse().ok()?, column.parse().ok()?)))
        });
        let (message, at) = placed.unwrap_or((&message, Location::empty()));
        self.error_at(
            at,
            format!(
                "syntax error: {}",
                message
                    .replace("Expected: ", "expected ")
                    .replace("found: EOF", "found the end")
                    .replace("found: ", "found ")
            ),
        )
    }
}

fn suffix_type(suffix: &str, number: &str) -> Option<String> {
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    Some(match suffix.to_lowercase().as_str() {
        "y" => "tinyint".into(),
        "s" => "smallint".into(),
        "l" => "bigint".into(),
        "f" => "float".into(),
        "d" => "double".into(),
        "bd" => {
            let (fraction, exponent) = fraction.split_once(['e', 'E']).unwrap_or((fraction, "0"));
            let (whole, exponent) = whole.split_once(['e', 'E']).unwrap_or((whole, exponent));
            let exponent = i64::from(exponent.parse::<i32>().ok()?);
            let scale = (fraction.len() as i64 - exponent).max(0);
            format!(
                "decimal({},{scale})",
                ((whole.trim_start_matches('0').len() as i64 + exponent).max(0) + scale).max(1)
            )
        }
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_semicolon_in_a_string_a_name_or_a_comment_does_not_split() {
        let sources = split("SELECT ';', `a;b` -- ;\n;; /* ; */ SELECT 'it\\'s'").unwrap();
        assert_eq!(
            sources.iter().map(Source::canonical).collect::<Vec<_>>(),
            ["select \";\" , `a;b`", "select \"it's\""]
        );
    }

    #[test]
    fn escapes_are_sparks() {
        assert_eq!(unescaped(r"a\tb\u00e9\101\%\q''", '\''), "a\tbéA\\%q'");
    }
}
