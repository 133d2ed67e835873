//! Deserialization and JSON Schema of a route's `sql`.

use std::borrow::Cow;
use std::fmt;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::value::MapAccessDeserializer;
use serde::de::{self, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::{ExpectedRows, Statement, Statements};

impl<'de> Deserialize<'de> for Statements {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(StatementsVisitor)
    }
}

/// A manual visitor, because an untagged enum's error would not name the invalid key or value.
struct StatementsVisitor;

impl<'de> Visitor<'de> for StatementsVisitor {
    type Value = Statements;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a statement, { sql = \"…\", rows = \"any\" }, or a list of those")
    }

    fn visit_str<E: de::Error>(self, sql: &str) -> Result<Statements, E> {
        Ok(Statements(vec![Statement { sql: sql.to_owned(), rows: ExpectedRows::One }]))
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Statements, A::Error> {
        Ok(Statements(vec![Statement::deserialize(MapAccessDeserializer::new(map))?]))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Statements, A::Error> {
        let mut statements = Vec::new();
        while let Some(Statements(element)) = list.next_element()? {
            statements.extend(element);
        }
        Ok(Statements(statements))
    }
}

impl JsonSchema for Statements {
    fn schema_name() -> Cow<'static, str> {
        "Statements".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        let statement = json_schema!({"anyOf": [
            {"type": "string"},
            {
                "type": "object",
                "properties": {
                    "sql": {"type": "string"},
                    "rows": {"enum": ["one", "any"], "default": "one", "description": "How many rows it must match."},
                },
                "required": ["sql"],
                "additionalProperties": false,
            },
        ]});
        json_schema!({"anyOf": [statement, {"type": "array", "items": statement, "minItems": 1}]})
    }
}
