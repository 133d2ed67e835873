//! Writes a value as JSON. A value from an event keeps its original text.

use super::Value;
use crate::json::write_string;

impl Value<'_> {
    pub fn to_json(&self) -> Vec<u8> {
        let mut out = Vec::new();
        self.write_json(&mut out);
        out
    }

    fn write_json(&self, out: &mut Vec<u8>) {
        match self {
            Value::Null | Value::Optional(None) => out.extend(b"null"),
            Value::Optional(Some(value)) => value.write_json(out),
            Value::Json(json) => out.extend(json.as_raw_text().as_bytes()),
            Value::List(items) => {
                write_delimited(out, b"[]", items.iter(), |out, item| item.write_json(out))
            }
            Value::Map(entries) => {
                write_delimited(out, b"{}", entries.iter(), |out, (key, value)| {
                    write_string(out, key);
                    out.push(b':');
                    value.write_json(out);
                })
            }
            Value::Form(pairs) => Value::from_entries(
                pairs.iter().map(|(name, value)| (&**name, Value::from(&**value))),
            )
            .write_json(out),
            Value::Text(_) | Value::Time(_) | Value::Duration(_) => {
                write_string(out, &self.as_text().unwrap_or_default())
            }
            _ => out.extend(self.as_text().unwrap_or_default().as_bytes()),
        }
    }
}

fn write_delimited<T>(
    out: &mut Vec<u8>,
    brackets: &[u8; 2],
    items: impl Iterator<Item = T>,
    write: impl Fn(&mut Vec<u8>, T),
) {
    out.push(brackets[0]);
    for (index, item) in items.enumerate() {
        if index > 0 {
            out.push(b',');
        }
        write(out, item);
    }
    out.push(brackets[1]);
}
