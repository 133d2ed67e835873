use serde_json::Value;

/// One of several equivalent JSON serializations. A receiver that verifies the signature over anything but
/// the raw bytes fails on some of them.
#[derive(Clone, Copy)]
pub struct JsonStyle {
    reversed: bool,
    spaced: bool,
    escaped: bool,
}

impl JsonStyle {
    pub fn from_rng(random: &mut fastrand::Rng) -> Self {
        Self { reversed: random.bool(), spaced: random.bool(), escaped: random.bool() }
    }

    pub fn serialize_value(self, value: &Value) -> String {
        let (comma, colon) = if self.spaced { (",\n  ", " : ") } else { (",", ":") };
        match value {
            Value::Object(fields) => {
                let field = |(name, value): (&String, &Value)| {
                    self.serialize_value(&name.as_str().into())
                        + colon
                        + &self.serialize_value(value)
                };
                let mut fields: Vec<String> = fields.iter().map(field).collect();
                if self.reversed {
                    fields.reverse();
                }
                format!("{{{}}}", fields.join(comma))
            }
            Value::Array(items) => format!(
                "[{}]",
                items.iter().map(|item| self.serialize_value(item)).collect::<Vec<_>>().join(comma)
            ),
            Value::String(text) if self.escaped && !text.is_ascii() => {
                value.to_string().encode_utf16().map(escape_code_unit).collect()
            }
            _ => value.to_string(),
        }
    }
}

fn escape_code_unit(unit: u16) -> String {
    match u8::try_from(unit) {
        Ok(byte) if byte.is_ascii() => char::from(byte).into(),
        _ => format!("\\u{unit:04X}"),
    }
}
