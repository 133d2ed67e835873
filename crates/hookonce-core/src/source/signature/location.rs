//! The location and format of a signature and its timestamp in a request.

use std::borrow::Cow;

use hookonce_expr::json::{JsonKind, JsonRef};
use http::{HeaderMap, HeaderName};
use smallvec::SmallVec;

use crate::setting_values::ValidationError;
use crate::source::redact::Edit;
use crate::source::{VerificationError, headers};

#[derive(Debug, PartialEq)]
pub enum ValueLocation {
    Header(HeaderName),
    Field(FieldPath),
}

impl ValueLocation {
    pub fn new(
        header: &Option<String>,
        field: &Option<String>,
    ) -> Result<Option<ValueLocation>, ValidationError> {
        Ok(match (header, field) {
            (None, None) => None,
            (Some(name), None) => {
                Some(ValueLocation::Header(headers::parse_header_name("signature", name)?))
            }
            (None, Some(path)) => Some(ValueLocation::Field(FieldPath::new(path))),
            _ => {
                return Err(ValidationError::new(
                    "signature",
                    "name a header or a field, not both",
                ));
            }
        })
    }

    pub fn read_value<'a>(
        &self,
        headers: &'a HeaderMap,
        event: Option<JsonRef<'a>>,
    ) -> Result<Cow<'a, str>, VerificationError> {
        let found = match self {
            ValueLocation::Header(name) => {
                headers.get(name).map(|v| String::from_utf8_lossy(v.as_bytes()))
            }
            ValueLocation::Field(path) => event.and_then(|event| path.read_field(event)),
        };
        found.ok_or_else(|| self.build_missing_error())
    }

    pub fn build_missing_error(&self) -> VerificationError {
        VerificationError::Missing(match self {
            ValueLocation::Header(name) => format!("the `{name}` header"),
            ValueLocation::Field(path) => format!("the `{}` field", path.0.join(".")),
        })
    }
}

/// The member names on the path from an event to one of its fields.
#[derive(Debug, PartialEq)]
pub struct FieldPath(Vec<String>);

impl FieldPath {
    pub fn new(text: &str) -> FieldPath {
        FieldPath(text.split('.').map(String::from).collect())
    }

    pub fn read_field<'a>(&self, event: JsonRef<'a>) -> Option<Cow<'a, str>> {
        let value = self.0.iter().try_fold(event, |value, name| value.get_member(name))?;
        (value.get_kind() != JsonKind::Null)
            .then(|| value.as_str().unwrap_or(value.as_raw_text().into()))
    }

    /// The edit that sets the field to `json`, adding any missing parent objects.
    pub fn build_edit(&self, event: JsonRef, json: &str) -> Edit {
        let mut value = event;
        let mut names = &self.0[..];
        while let Some(inner) = names.first().and_then(|name| value.get_member(name)) {
            (value, names) = (inner, &names[1..]);
        }
        let wrap = |inner, name: &String| format!("{{{}:{inner}}}", serde_json::json!(name));
        let nested = names.iter().rfold(json.to_owned(), wrap);
        if names.is_empty() || value.iter_members().next().is_none() {
            return (value.span(), nested.into());
        }
        let start = value.span().start;
        (start..start + 1, format!("{},", &nested[..nested.len() - 1]).into())
    }
}

/// A list such as `t={timestamp},v1={signature}`. Its entries are read by name, in any order, and
/// unknown ones are ignored.
#[derive(Debug)]
pub struct SignatureFormat {
    entries: Vec<(String, FormatPlaceholder)>,
    separator: Option<String>,
    /// Its entries have no names, as in `{timestamp}.{signature}`, so they are read by position.
    is_positional: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FormatPlaceholder {
    Signature,
    Timestamp,
    KeyId,
}

#[derive(Default)]
pub struct SignatureEntries<'a> {
    pub signatures: SmallVec<&'a str, 2>,
    pub timestamp: Option<&'a str>,
    pub key_id: Option<&'a str>,
}

impl<'a> SignatureEntries<'a> {
    fn add_value(&mut self, placeholder: FormatPlaceholder, value: &'a str) {
        match placeholder {
            FormatPlaceholder::Signature => self.signatures.push(value),
            FormatPlaceholder::Timestamp => self.timestamp = self.timestamp.or(Some(value)),
            FormatPlaceholder::KeyId => self.key_id = self.key_id.or(Some(value)),
        }
    }
}

/// One placeholder, with the text before it.
fn parse_entry(text: &str) -> Option<(String, FormatPlaceholder)> {
    let (prefix, placeholder) = text.strip_suffix('}')?.split_once('{')?;
    let placeholder = match placeholder {
        "signature" => FormatPlaceholder::Signature,
        "timestamp" => FormatPlaceholder::Timestamp,
        "key_id" => FormatPlaceholder::KeyId,
        _ => return None,
    };
    Some((prefix.to_owned(), placeholder))
}

impl SignatureFormat {
    pub fn from_pattern(
        text: &str,
        separator: Option<&str>,
    ) -> Result<SignatureFormat, ValidationError> {
        let inferred_separator = text.split_once('}').and_then(|(_, rest)| rest.chars().next());
        let separator = separator.map(String::from).or(inferred_separator.map(String::from));
        let mut format = SignatureFormat { entries: Vec::new(), separator, is_positional: false };
        let named: Option<Vec<_>> = format.split_entries(text).map(parse_entry).collect();
        // An unnamed signature may be at any index, since each entry is tried. Other unnamed entries
        // must be first.
        let has_names = |entries: &Vec<(String, FormatPlaceholder)>| {
            let unnamed = || entries.iter().enumerate().filter(|(_, (name, _))| name.is_empty());
            unnamed().count() < 2
                && unnamed().all(|(index, (_, placeholder))| {
                    index == 0 || *placeholder == FormatPlaceholder::Signature
                })
        };
        format.entries = named.filter(has_names).unwrap_or_else(|| {
            (format.separator, format.is_positional) = (None, true);
            text.split_inclusive('}').map(parse_entry).collect::<Option<_>>().unwrap_or_default()
        });
        let has_adjacent_placeholders =
            format.entries.iter().skip(1).any(|(delimiter, _)| delimiter.is_empty());
        if !format.has_placeholder(FormatPlaceholder::Signature)
            || (format.is_positional && has_adjacent_placeholders)
        {
            let message =
                "write `format` like \"sha256={signature}\" or \"t={timestamp},v1={signature}\"";
            return Err(ValidationError::new("signature", message));
        }
        Ok(format)
    }

    pub fn has_placeholder(&self, placeholder: FormatPlaceholder) -> bool {
        self.entries.iter().any(|(_, known)| *known == placeholder)
    }

    fn split_entries<'a>(&self, text: &'a str) -> impl Iterator<Item = &'a str> {
        let (count, separator) = self.separator.as_deref().map_or((1, ","), |s| (usize::MAX, s));
        text.splitn(count, separator).map(str::trim)
    }

    pub fn parse_entries<'a>(&self, text: &'a str) -> SignatureEntries<'a> {
        let mut parsed = SignatureEntries::default();
        if self.is_positional {
            let mut rest = text.strip_prefix(&self.entries[0].0).unwrap_or_default();
            for (index, (_, placeholder)) in self.entries.iter().enumerate() {
                let next = self.entries.get(index + 1);
                let split_result = next.and_then(|(delimiter, _)| match placeholder {
                    // An RFC 3339 timestamp contains these separators, but a signature never does.
                    FormatPlaceholder::Timestamp
                        if index + 2 == self.entries.len()
                            && [":", "."].contains(&&**delimiter) =>
                    {
                        rest.rsplit_once(delimiter)
                    }
                    _ => rest.split_once(delimiter),
                });
                let value;
                (value, rest) = split_result.unwrap_or((rest, ""));
                parsed.add_value(*placeholder, value);
            }
            return parsed;
        }
        for entry in self.split_entries(text) {
            for (prefix, placeholder) in &self.entries {
                let named = entry.split_at_checked(prefix.len());
                if let Some((_, value)) = named.filter(|(n, _)| n.eq_ignore_ascii_case(prefix)) {
                    parsed.add_value(*placeholder, value);
                }
            }
        }
        parsed
    }

    pub fn format_entries(&self, signature: &str, timestamp: &str, key_id: &str) -> String {
        let entries = self.entries.iter().map(|(prefix, placeholder)| match placeholder {
            FormatPlaceholder::Signature => format!("{prefix}{signature}"),
            FormatPlaceholder::Timestamp => format!("{prefix}{timestamp}"),
            FormatPlaceholder::KeyId => format!("{prefix}{key_id}"),
        });
        entries.collect::<Vec<_>>().join(self.separator.as_deref().unwrap_or_default())
    }
}
