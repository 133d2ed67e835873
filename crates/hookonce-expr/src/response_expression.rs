//! Extracts a value from an API response with a user-defined expression.

use serde::{Deserialize, Deserializer, de};

use super::{Expr, Scope, Value, Var};
use crate::json::Json;

/// A CEL expression over `answer`, the JSON response of a provider's API.
#[derive(Clone, Debug, schemars::JsonSchema)]
#[schemars(rename = "Shape")]
pub struct ResponseExpression(Expr);

impl ResponseExpression {
    /// Compiles a built-in default. Panics if `text` is invalid.
    pub fn from_default_text(text: &str) -> ResponseExpression {
        ResponseExpression(Expr::compile_text(text).expect("a default expression is valid"))
    }

    pub fn expression(&self) -> &Expr {
        &self.0
    }

    /// Returns the expression's value for `response`, as JSON.
    pub fn evaluate_on_response(&self, response: &[u8]) -> Result<Vec<u8>, String> {
        let response = Json::from_bytes(response)
            .map_err(|error| format!("the answer is not JSON: {error}"))?;
        let scope = ResponseScope(response);
        let value = self
            .0
            .evaluate_value(&scope)
            .map_err(|error| format!("`{}` fails: {error}", self.0.text()));
        Ok(value?.to_json())
    }
}

impl<'de> Deserialize<'de> for ResponseExpression {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<ResponseExpression, D::Error> {
        let expr = Expr::deserialize(deserializer)?;
        expr.check_allowed_variables(&[Var::Answer]).map_err(de::Error::custom)?;
        Ok(ResponseExpression(expr))
    }
}

struct ResponseScope(Json);

impl Scope for ResponseScope {
    fn get_variable(&self, var: Var) -> Option<Value<'_>> {
        (var == Var::Answer).then(|| self.0.get_root().into())
    }
}
