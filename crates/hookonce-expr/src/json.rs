//! Zero-copy JSON. Values are slices of the input text, so numbers keep their digits, a lone surrogate is
//! not an error, and only the containers that are accessed are indexed.

use std::borrow::Cow;
use std::fmt;
use std::ops::Range;
use std::str::FromStr;
use std::sync::{Arc, OnceLock};

use serde::de::{Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

/// The maximum nesting depth of containers.
pub const DEPTH_MAX: usize = 128;
/// The maximum number of values in one document.
pub const VALUES_MAX: usize = 1_000_000;

/// A valid JSON document.
#[derive(Debug)]
pub struct Json {
    text: Arc<str>,
    root: JsonNode,
}

/// One value inside a [`Json`].
#[derive(Clone, Copy, Debug)]
pub struct JsonRef<'a> {
    text: &'a Arc<str>,
    node: &'a JsonNode,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JsonKind {
    Null,
    Bool,
    Number,
    String,
    Array,
    Object,
}

#[derive(Debug, thiserror::Error)]
pub enum JsonError {
    #[error("it is not UTF-8 text: {0}")]
    Encoding(#[from] std::str::Utf8Error),
    #[error("it is not JSON: {0}")]
    Syntax(#[from] serde_json::Error),
    #[error("its JSON nests deeper than {DEPTH_MAX} levels")]
    TooDeep,
    #[error("its JSON holds more than {VALUES_MAX} values")]
    TooManyValues,
}

#[derive(Debug)]
struct JsonNode {
    /// The member's name with its quotes; empty for an array's element.
    name: Range<usize>,
    span: Range<usize>,
    children: OnceLock<Box<[JsonNode]>>,
}

impl Json {
    pub fn from_bytes(bytes: &[u8]) -> Result<Json, JsonError> {
        let text = std::str::from_utf8(bytes)?;
        check_limits(bytes)?;
        let value = text.trim_matches([' ', '\t', '\r', '\n']);
        let children = if value.starts_with(['{', '[']) {
            index_children(text, text)?
        } else {
            serde_json::from_str::<&RawValue>(text)?;
            Box::default()
        };
        let root = JsonNode { name: 0..0, span: get_span(text, value), children: children.into() };
        Ok(Json { text: text.into(), root })
    }

    pub fn get_root(&self) -> JsonRef<'_> {
        JsonRef { text: &self.text, node: &self.root }
    }
}

impl<'a> JsonRef<'a> {
    pub fn get_kind(self) -> JsonKind {
        match self.as_raw_text().as_bytes().first() {
            Some(b'{') => JsonKind::Object,
            Some(b'[') => JsonKind::Array,
            Some(b'"') => JsonKind::String,
            Some(b't' | b'f') => JsonKind::Bool,
            Some(b'n') | None => JsonKind::Null,
            Some(_) => JsonKind::Number,
        }
    }

    /// Returns the value's text exactly as in the input.
    pub fn as_raw_text(self) -> &'a str {
        &self.text[self.node.span.clone()]
    }

    /// The byte range of [`as_raw_text`](Self::as_raw_text) in the input.
    pub fn span(self) -> Range<usize> {
        self.node.span.clone()
    }

    /// This value as a document of its own, which shares the text and keeps its spans.
    pub fn to_json(self) -> Json {
        let root = JsonNode { name: 0..0, span: self.span(), children: OnceLock::new() };
        Json { text: self.text.clone(), root }
    }

    pub fn as_str(self) -> Option<Cow<'a, str>> {
        (self.get_kind() == JsonKind::String).then(|| unquote_string(self.as_raw_text()))
    }

    /// Returns the member `name`. Of duplicate names the last wins, as in JavaScript, PHP and Python.
    pub fn get_member(self, name: &str) -> Option<JsonRef<'a>> {
        self.iter_members().rfind(|(key, _)| key == name).map(|(_, value)| value)
    }

    /// An object's members in order; empty for any other value.
    pub fn iter_members(self) -> impl DoubleEndedIterator<Item = (Cow<'a, str>, JsonRef<'a>)> {
        let nodes = if self.get_kind() == JsonKind::Object { self.get_child_nodes() } else { &[] };
        let text = self.text;
        nodes
            .iter()
            .map(move |node| (unquote_string(&text[node.name.clone()]), JsonRef { text, node }))
    }

    /// An array's elements, or an object's values.
    pub fn iter_children(self) -> impl ExactSizeIterator<Item = JsonRef<'a>> + DoubleEndedIterator {
        self.get_child_nodes().iter().map(move |node| JsonRef { text: self.text, node })
    }

    pub fn get_child(self, index: usize) -> Option<JsonRef<'a>> {
        self.get_child_nodes().get(index).map(|node| JsonRef { text: self.text, node })
    }

    fn get_child_nodes(self) -> &'a [JsonNode] {
        if !matches!(self.get_kind(), JsonKind::Array | JsonKind::Object) {
            return &[];
        }
        // The whole text was validated, so indexing a part of it cannot fail.
        self.node
            .children
            .get_or_init(|| index_children(self.text, self.as_raw_text()).unwrap_or_default())
    }
}

/// Appends `text` as a JSON string.
pub fn write_string(out: &mut Vec<u8>, text: &str) {
    serde_json::to_writer(out, text).expect("text always serialises");
}

fn index_children(text: &str, container: &str) -> serde_json::Result<Box<[JsonNode]>> {
    let mut parser = serde_json::Deserializer::from_str(container);
    let nodes = parser.deserialize_any(ChildrenVisitor(text))?;
    parser.end()?;
    Ok(nodes.into())
}

struct ChildrenVisitor<'a>(&'a str);

impl ChildrenVisitor<'_> {
    fn create_node(&self, name: Range<usize>, value: &RawValue) -> JsonNode {
        JsonNode { name, span: get_span(self.0, value.get()), children: OnceLock::new() }
    }
}

impl<'de> Visitor<'de> for ChildrenVisitor<'_> {
    type Value = Vec<JsonNode>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object or an array")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut seq: A) -> Result<Vec<JsonNode>, A::Error> {
        let mut nodes = Vec::new();
        while let Some(value) = seq.next_element::<&RawValue>()? {
            nodes.push(self.create_node(0..0, value));
        }
        Ok(nodes)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Vec<JsonNode>, A::Error> {
        let mut nodes = Vec::with_capacity(8);
        while let Some((name, value)) = map.next_entry::<&RawValue, &RawValue>()? {
            nodes.push(self.create_node(get_span(self.0, name.get()), value));
        }
        Ok(nodes)
    }
}

fn get_span(whole: &str, part: &str) -> Range<usize> {
    let start = part.as_ptr().addr() - whole.as_ptr().addr();
    start..start + part.len()
}

fn unquote_string(quoted: &str) -> Cow<'_, str> {
    struct LossyStringVisitor;
    impl Visitor<'_> for LossyStringVisitor {
        type Value = String;
        fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
            f.write_str("a string")
        }
        fn visit_bytes<E>(self, bytes: &[u8]) -> Result<String, E> {
            Ok(String::from_utf8_lossy(bytes).into_owned())
        }
    }
    let inner = &quoted[1..quoted.len() - 1];
    if !inner.as_bytes().contains(&b'\\') {
        return Cow::Borrowed(inner);
    }
    // `deserialize_bytes` accepts a lone surrogate, which `deserialize_str` would reject.
    let text = serde_json::Deserializer::from_str(quoted).deserialize_bytes(LossyStringVisitor);
    Cow::Owned(text.unwrap_or_default())
}

fn check_limits(bytes: &[u8]) -> Result<(), JsonError> {
    let few_brackets = memchr::memchr2_iter(b'{', b'[', bytes).nth(DEPTH_MAX).is_none();
    if few_brackets && bytes.len() <= VALUES_MAX {
        return Ok(());
    }
    let mut depth = 0usize;
    let mut value_count = 0usize;
    let mut is_quoted = false;
    let mut is_escaped = false;
    for &byte in bytes {
        match byte {
            _ if is_escaped => is_escaped = false,
            b'\\' => is_escaped = is_quoted,
            b'"' => is_quoted = !is_quoted,
            _ if is_quoted => {}
            b'{' | b'[' if depth == DEPTH_MAX => return Err(JsonError::TooDeep),
            b'{' | b'[' => (depth, value_count) = (depth + 1, value_count + 1),
            b'}' | b']' => depth = depth.saturating_sub(1),
            b',' => value_count += 1,
            _ => {}
        }
    }
    if value_count > VALUES_MAX { Err(JsonError::TooManyValues) } else { Ok(()) }
}

/// Parses a number or a boolean, quoted or not.
pub fn parse_scalar<T: FromStr>(value: &serde_json::Value) -> Option<T> {
    value.as_str().map_or_else(|| value.to_string().parse().ok(), |text| text.parse().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_keep_their_original_text() {
        let text =
            " {\"z\":1, \"a\" : [2.50, {\"b\":\"cut \\ud83d\"}], \"\\u007a\":9007199254740993}\r\n";
        let json = Json::from_bytes(text.as_bytes()).unwrap();
        let list = json.get_root().get_member("a").unwrap();
        assert_eq!(list.get_child(0).unwrap().as_raw_text(), "2.50");
        assert_eq!(&text[list.span()], list.as_raw_text());
        let element = list.get_child(1).unwrap().to_json();
        assert!(
            element
                .get_root()
                .get_member("b")
                .unwrap()
                .as_str()
                .unwrap()
                .starts_with("cut \u{fffd}")
        );
        assert_eq!(json.get_root().get_member("z").unwrap().as_raw_text(), "9007199254740993");
    }

    #[test]
    fn malformed_and_oversized_documents_report_the_cause() {
        let error = |bytes: &[u8]| Json::from_bytes(bytes).unwrap_err().to_string();
        assert!(error(b"{\"a\":1} x").contains("not JSON"));
        assert!(error(b"").contains("not JSON"));
        assert!(error(b"\"\xff\"").contains("not UTF-8"));
        assert!(error("[".repeat(100_000).as_bytes()).contains("deeper than 128"));
        assert!(error(format!("[{}0]", "0,".repeat(VALUES_MAX)).as_bytes()).contains("more than"));
        let brackets_in_text = format!("[\"\\\"{}\"]", "[".repeat(500));
        assert!(Json::from_bytes(brackets_in_text.as_bytes()).is_ok());
    }
}
