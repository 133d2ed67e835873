//! Finds the divisions that fail on a remainder, without evaluating the expression.

use cel::common::ast::{EntryExpr, Expr, IdedExpr, LiteralValue, operators as op};

use super::canonical::format_expression;

pub fn list_integer_divisions(expression: &IdedExpr) -> Vec<String> {
    let children = list_children(expression);
    let mut divisions: Vec<_> = children.into_iter().flat_map(list_integer_divisions).collect();
    if matches!(&expression.expr, Expr::Call(call) if call.func_name == op::DIVIDE)
        && may_be_integer(expression)
    {
        divisions.push(format_expression(expression));
    }
    divisions
}

/// A field's type is unknown before the event arrives, so it may be an integer.
fn may_be_integer(expression: &IdedExpr) -> bool {
    match &expression.expr {
        Expr::Literal(literal) => matches!(literal, LiteralValue::Int(_)),
        Expr::Ident(_) | Expr::Select(_) => true,
        Expr::Call(call) => {
            let mut operands = list_children(expression).into_iter();
            match call.func_name.as_str() {
                "decimal" | "double" => false,
                op::ADD | op::SUBSTRACT | op::MULTIPLY | op::DIVIDE | op::MODULO | op::NEGATE => {
                    operands.all(may_be_integer)
                }
                op::CONDITIONAL => operands.skip(1).any(may_be_integer),
                "or" | "orValue" | "coalesce" => operands.any(may_be_integer),
                _ => true,
            }
        }
        _ => false,
    }
}

fn list_children(expression: &IdedExpr) -> Vec<&IdedExpr> {
    match &expression.expr {
        Expr::Call(call) => call.target.as_deref().into_iter().chain(&call.args).collect(),
        Expr::Select(select) => vec![&select.operand],
        Expr::List(list) => list.elements.iter().collect(),
        Expr::Map(map) => {
            let entries = map.entries.iter().flat_map(|entry| match &entry.expr {
                EntryExpr::MapEntry(entry) => vec![&entry.key, &entry.value],
                EntryExpr::StructField(field) => vec![&field.value],
            });
            entries.collect()
        }
        // A macro's arguments occur only in its step.
        Expr::Comprehension(comprehension) => {
            vec![&comprehension.iter_range, &comprehension.loop_step]
        }
        _ => Vec::new(),
    }
}

#[cfg(test)]
mod tests {
    use crate::Expr;

    #[test]
    fn only_divisions_of_possible_integers_are_listed() {
        for (text, expected) in [
            ("event.n/100", &["event.n / 100"][..]),
            ("event.n / 10 / event.m", &["event.n / 10", "event.n / 10 / event.m"]),
            ("decimal(event.n / 100)", &["event.n / 100"]),
            ("int(decimal(event.n)) / 2", &["int(decimal(event.n)) / 2"]),
            ("{'a': [event.items.map(i, i.q / 2)]}.a", &["i.q / 2"]),
            ("(event.a ? 1.5 : 2) / 2", &["(event.a ? 1.5 : 2) / 2"]),
            ("event.?n.orValue(0.0) / 2", &["event.?n.orValue(0.0) / 2"]),
            ("decimal(event.n) / 100 / 2", &[]),
            ("-(event.n.double() + 1) / 100", &[]),
            ("(event.a ? 1.5 : 2.5) / 2", &[]),
            ("event.n / 100.0 + int_div(event.n, 100) + event.n % 100", &[]),
            ("'1 / 2'", &[]),
        ] {
            assert_eq!(
                Expr::compile_text(text).unwrap().list_integer_divisions(),
                expected,
                "{text}"
            );
        }
    }
}
