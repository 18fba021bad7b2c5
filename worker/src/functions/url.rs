//! `parse_url`. As in Java, each part is given as it is written, where the `url` crate would normalise it.

use super::call::Call;
use super::{Kernel, TEXT, kernel};
use arrow::array::ArrayRef;
use dredge_common::{Result, fail};

pub fn kernels() -> Vec<Kernel> {
    vec![
        kernel("parse_url", "text text text...", TEXT, |call| parse(call, false)),
        kernel("try_parse_url", "text text text...", TEXT, |call| parse(call, true)),
    ]
}

fn is_valid(url: &str) -> bool {
    let is_coded = |rest: &str| rest.get(..2).is_some_and(|code| code.bytes().all(|byte| byte.is_ascii_hexdigit()));
    !url.contains(|c: char| c.is_whitespace() || c.is_control() || "\"<>\\^`{|}".contains(c))
        && url.split('%').skip(1).all(is_coded)
        && url.matches('#').count() < 2
        && !url.starts_with(':')
}

/// What is before a mark, and after it if it is there.
fn cut(text: &str, mark: char) -> (&str, Option<&str>) {
    text.split_once(mark).map_or((text, None), |(before, after)| (before, Some(after)))
}

/// The user and the host, if the authority is a server's.
fn server(authority: &str) -> Option<(Option<&str>, &str)> {
    let (user, place) = authority.split_once('@').map_or((None, authority), |(user, place)| (Some(user), place));
    let (host, port) = place.rsplit_once(':').filter(|_| !place.ends_with(']')).unwrap_or((place, ""));
    let is_name = !host.is_empty() && host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-".contains(&byte));
    ((is_name || host.starts_with('[')) && port.bytes().all(|byte| byte.is_ascii_digit())).then_some((user, host))
}

fn part<'a>(url: &'a str, name: &str) -> Option<&'a str> {
    let (url, fragment) = cut(url, '#');
    let scheme = url.split_once(':').filter(|(scheme, _)| !scheme.contains(['/', '?']));
    let rest = scheme.map_or(url, |(_, rest)| rest);
    let (authority, file) = match rest.strip_prefix("//") {
        Some(rest) => rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len())),
        None => ("", rest),
    };
    match name {
        "PROTOCOL" => scheme.map(|(scheme, _)| scheme),
        "REF" => fragment,
        // Such as `mailto:…`, which has no other parts.
        _ if scheme.is_some() && !rest.starts_with('/') => None,
        "AUTHORITY" => Some(authority).filter(|authority| !authority.is_empty()),
        "HOST" => Some(server(authority)?.1),
        "USERINFO" => server(authority)?.0,
        "FILE" => Some(file),
        "PATH" => Some(cut(file, '?').0),
        "QUERY" => cut(file, '?').1,
        _ => None,
    }
}

fn parse(call: &Call, is_lenient: bool) -> Result<ArrayRef> {
    let (urls, names, keys) = (call.text(0), call.text(1), (call.args.len() > 2).then(|| call.text(2)));
    call.each_text(|row, out| {
        let (url, name) = (urls.at(row), names.at(row));
        if !is_valid(url) {
            return if is_lenient {
                Ok(false)
            } else {
                fail!(Data, "'{url}' is not a URL; try_parse_url gives null instead")
            };
        }
        let found = part(url, name).and_then(|found| match &keys {
            None => Some(found),
            Some(_) if name != "QUERY" => None,
            Some(keys) => found.split('&').find_map(|pair| pair.strip_prefix(keys.at(row))?.strip_prefix('=')),
        });
        Ok(found.map(|found| out.push_str(found)).is_some())
    })
}
