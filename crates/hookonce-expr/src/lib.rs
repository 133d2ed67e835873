//! CEL expressions on a zero-copy [JSON view](json).
//!
//! The `cel` crate parses them; they are evaluated here because its own values
//! are floats, and because it would convert a whole event in order to read one field.

mod canonical;
mod compile;
#[cfg(test)]
mod conformance;
mod division;
mod eval;
mod functions;
pub mod json;
mod operators;
mod response_expression;
mod serialization;
#[cfg(test)]
mod tests;
mod value;

use std::borrow::Cow;
use std::sync::Arc;

pub use operators::DIVISION_REMEDY;
pub use response_expression::ResponseExpression;
pub use value::{Value, convert_nanos_to_seconds, parse_decimal, parse_time};

/// A compiled expression. In settings it is a string.
#[derive(Clone, Debug)]
pub struct Expr(Arc<CompiledExpr>);

#[derive(Debug)]
struct CompiledExpr {
    text: String,
    root: compile::ExprNode,
    used_variables: Vec<Var>,
}

/// An input that an expression can read from its [`Scope`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Var {
    Event,
    Request,
    Headers,
    Hook,
    Delta,
    Total,
    /// The response body, in a [`ResponseExpression`].
    Answer,
    /// The `contact(key)` function.
    Contact,
}

impl Var {
    pub fn name(self) -> &'static str {
        match self {
            Var::Event => "event",
            Var::Request => "request",
            Var::Headers => "headers",
            Var::Hook => "hook",
            Var::Delta => "delta",
            Var::Total => "total",
            Var::Answer => "answer",
            Var::Contact => "contact()",
        }
    }
}

/// Supplies the variables of one evaluation.
pub trait Scope {
    fn get_variable(&self, var: Var) -> Option<Value<'_>>;

    /// Returns the contact record that the application stored under the key.
    fn get_contact(&self, _key: &str) -> Option<Value<'_>> {
        None
    }
}

/// An evaluation error. Messages name fields and types, never an event's values.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum EvalError {
    #[error("there is no field `{0}`")]
    Missing(String),
    #[error("it needs more than {} steps", eval::STEPS_MAX)]
    CostLimitExceeded,
    #[error("{0}")]
    Invalid(String),
}

type EvalResult<'a> = Result<Value<'a>, EvalError>;

pub fn fail_evaluation<T>(message: impl Into<String>) -> Result<T, EvalError> {
    Err(EvalError::Invalid(message.into()))
}

impl Expr {
    pub fn compile_text(text: &str) -> Result<Expr, String> {
        let (root, uses) = compile::compile_expression(text)?;
        Ok(Expr(Arc::new(CompiledExpr { text: text.into(), root, used_variables: uses })))
    }

    pub fn evaluate_value<'a>(&'a self, scope: &'a dyn Scope) -> Result<Value<'a>, EvalError> {
        eval::evaluate_tree(&self.0.root, scope)
    }

    /// Evaluates a condition.
    pub fn evaluate_condition(&self, scope: &dyn Scope) -> Result<bool, EvalError> {
        self.evaluate_value(scope)?.to_bool()
    }

    pub fn text(&self) -> &str {
        &self.0.text
    }

    /// Returns CEL text that is independent of whitespace, comments, quote style, trailing commas and
    /// redundant parentheses. It is stored, so its format must not change between releases.
    pub fn to_canonical_text(&self) -> String {
        canonical::format_expression(&self.parse_syntax())
    }

    /// Returns the canonical text of each `/` whose operands may both be integers.
    pub fn list_integer_divisions(&self) -> Vec<String> {
        division::list_integer_divisions(&self.parse_syntax())
    }

    fn parse_syntax(&self) -> cel::common::ast::IdedExpr {
        compile::parse_text(self.text()).expect("the text of a compiled expression parses")
    }

    /// Returns the keys of a map literal, such as `{"a": 1, "b": 2}`.
    pub fn list_map_keys(&self) -> Option<Vec<&str>> {
        let compile::ExprNode::Map(entries) = &self.0.root else { return None };
        let names = entries.iter().map(|(name, _)| match name {
            compile::ExprNode::Text(name) => Some(&**name),
            _ => None,
        });
        names.collect()
    }

    /// The string literals that begin the lists that it can yield: `a` and `b` for
    /// `c ? ["a", x] : ["b", y]`. Computed elements are left out.
    pub fn list_first_element_literals(&self) -> Vec<&str> {
        let mut literals = Vec::new();
        // Each node, with whether it is a list's first element.
        let mut pending = vec![(&self.0.root, false)];
        while let Some((node, is_first_element)) = pending.pop() {
            match node {
                compile::ExprNode::If(operands) => {
                    pending.extend(operands[1..].iter().map(|branch| (branch, is_first_element)));
                }
                compile::ExprNode::List(items) if !is_first_element => {
                    pending.extend(items.first().map(|item| (&item.value, true)));
                }
                compile::ExprNode::Text(text) if is_first_element => literals.push(&**text),
                _ => {}
            }
        }
        literals
    }

    pub fn uses_variable(&self, var: Var) -> bool {
        self.0.used_variables.contains(&var)
    }

    /// Rejects an expression that reads a variable outside `allowed`.
    pub fn check_allowed_variables(&self, allowed: &[Var]) -> Result<(), String> {
        let Some(var) = self.0.used_variables.iter().find(|var| !allowed.contains(var)) else {
            return Ok(());
        };
        let names: Vec<_> = allowed.iter().map(|var| var.name()).collect();
        Err(format!("`{}` is not available here; use {}", var.name(), names.join(", ")))
    }
}

impl<'de> serde::Deserialize<'de> for Expr {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Expr, D::Error> {
        Expr::compile_text(&String::deserialize(deserializer)?).map_err(serde::de::Error::custom)
    }
}

impl serde::Serialize for Expr {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.text())
    }
}

impl schemars::JsonSchema for Expr {
    fn schema_name() -> Cow<'static, str> {
        "Expression".into()
    }

    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        schemars::json_schema!({"type": "string", "description": "A CEL expression."})
    }
}
