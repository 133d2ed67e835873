//! Blanks the values of named fields, at any depth, and leaves every other byte as it is.

use std::ops::Range;

use bytes::Bytes;
use hookonce_expr::json::{Json, JsonKind, write_string};
use memchr::memmem::Finder;
use serde::de::IgnoredAny;

use super::body;
use crate::event::Headers;

const BLANK: &str = "\"\"";

#[derive(Debug)]
pub struct Redactor {
    names: Vec<Finder<'static>>,
    kept_members: Vec<String>,
}

pub type Edit = (Range<usize>, Vec<u8>);

impl Redactor {
    pub fn new(names: &[String]) -> Redactor {
        let names = names.iter().map(|name| Finder::new(name).into_owned()).collect();
        Redactor { names, kept_members: Vec::new() }
    }

    /// A named field that is a JSON object then stays one, and only `members` keep their values.
    pub fn with_kept_members(self, members: &[String]) -> Redactor {
        Redactor { kept_members: members.to_vec(), ..self }
    }

    pub fn is_empty(&self) -> bool {
        self.names.is_empty()
    }

    /// The result is fully redacted only if it parses. Returns `None` if `body` is found to be
    /// unparsable.
    pub fn redact_body(&self, body: &Bytes, headers: &Headers) -> Option<Bytes> {
        if self.is_empty() {
            return Some(body.clone());
        }
        let edits = if body::is_form(body, headers) {
            self.find_form_edits(body)
        } else {
            self.find_json_edits(body)
        }?;
        Some(if edits.is_empty() { body.clone() } else { apply_edits(body, &edits).into() })
    }

    fn is_redacted_name(&self, name: &[u8]) -> bool {
        self.names.iter().any(|hidden| hidden.needle() == name)
    }

    /// If `json` has no backslash, a name can occur only literally, so a substring search suffices.
    fn may_contain_redacted_name(&self, json: &[u8]) -> bool {
        memchr::memchr(b'\\', json).is_some() || self.names.iter().any(|n| n.find(json).is_some())
    }

    fn find_json_edits(&self, json: &[u8]) -> Option<Vec<Edit>> {
        let mut edits = Vec::new();
        let mut position = if self.may_contain_redacted_name(json) { 0 } else { json.len() };
        while let Some(offset) = memchr::memchr(b'"', &json[position..]) {
            let start = position + offset;
            position = find_string_end(json, start)?;
            if let Some(value) = json[position..].trim_ascii_start().strip_prefix(b":")
                && self.is_redacted_quoted_name(&json[start..position])
            {
                let value = value.trim_ascii_start();
                let start = json.len() - value.len();
                position = start + measure_value_length(value)?;
                let blanked = self.blank_members(&json[start..position]);
                edits.push((start..position, blanked.unwrap_or_else(|| BLANK.into())));
            }
        }
        Some(edits)
    }

    /// Returns `None` if nothing of `value` is kept.
    fn blank_members(&self, value: &[u8]) -> Option<Vec<u8>> {
        if self.kept_members.is_empty() {
            return None;
        }
        let object = Json::from_bytes(value)
            .ok()
            .filter(|json| json.get_root().get_kind() == JsonKind::Object)?;
        let mut output = b"{".to_vec();
        for (index, (name, member)) in object.get_root().iter_members().enumerate() {
            if index > 0 {
                output.push(b',');
            }
            write_string(&mut output, &name);
            output.push(b':');
            let is_kept = self.kept_members.iter().any(|kept| *kept == name);
            output.extend(if is_kept { member.as_raw_text() } else { BLANK }.as_bytes());
        }
        output.push(b'}');
        Some(output)
    }

    fn is_redacted_quoted_name(&self, quoted: &[u8]) -> bool {
        if !quoted.contains(&b'\\') {
            return self.is_redacted_name(&quoted[1..quoted.len() - 1]);
        }
        serde_json::from_slice::<String>(quoted)
            .is_ok_and(|name| self.is_redacted_name(name.as_bytes()))
    }

    fn find_form_edits(&self, form: &[u8]) -> Option<Vec<Edit>> {
        if body::has_too_many_fields(form) {
            return None;
        }
        let mut edits = Vec::new();
        let mut start = 0;
        for pair in form.split(|byte| *byte == b'&') {
            if let Some(equals) = memchr::memchr(b'=', pair)
                && let Some((name, value)) = form_urlencoded::parse(pair).next()
                && let Some(value) = self.redact_form_value(&name, value.as_bytes())
            {
                edits.push((start + equals + 1..start + pair.len(), value));
            }
            start += pair.len() + 1;
        }
        Some(edits)
    }

    /// Returns the replacement for `value`, if any. Form fields nest as `card[number]` or as embedded
    /// JSON.
    fn redact_form_value(&self, name: &str, value: &[u8]) -> Option<Vec<u8>> {
        if self.is_redacted_name(name.as_bytes())
            || name.split(['[', ']']).any(|n| self.is_redacted_name(n.as_bytes()))
        {
            return Some(Vec::new());
        }
        if !matches!(value.trim_ascii_start().first(), Some(b'{' | b'['))
            || !self.may_contain_redacted_name(value)
        {
            return None;
        }
        let edits = measure_value_length(value).and_then(|_| self.find_json_edits(value));
        match edits {
            Some(edits) if edits.is_empty() => None,
            Some(edits) => {
                let json = apply_edits(value, &edits);
                Some(form_urlencoded::byte_serialize(&json).collect::<String>().into())
            }
            None => self.names.iter().any(|name| name.find(value).is_some()).then(Vec::new),
        }
    }
}

/// Applies edits that are in order and do not overlap.
pub fn apply_edits(text: &[u8], edits: &[Edit]) -> Vec<u8> {
    let mut output = Vec::with_capacity(text.len());
    let mut position = 0;
    for (range, replacement) in edits {
        output.extend(&text[position..range.start]);
        output.extend(replacement);
        position = range.end;
    }
    output.extend(&text[position..]);
    output
}

fn find_string_end(json: &[u8], opening_quote: usize) -> Option<usize> {
    let mut position = opening_quote + 1;
    loop {
        position += memchr::memchr2(b'"', b'\\', json.get(position..)?)?;
        if json[position] == b'"' {
            return Some(position + 1);
        }
        position += 2;
    }
}

fn measure_value_length(json: &[u8]) -> Option<usize> {
    let mut values = serde_json::Deserializer::from_slice(json).into_iter::<IgnoredAny>();
    values.next()?.ok()?;
    Some(values.byte_offset())
}
