//! Prints a syntax tree as CEL in one fixed format.
//!
//! The output is stored, so it must not depend on the parser's version: macros are printed as calls
//! and not as their expansions, and a chain of `&&` or `||` is printed flat however it was balanced.

use cel::common::ast::{
    CallExpr, ComprehensionExpr, EntryExpr, Expr, IdedExpr, LiteralValue, operators as op,
};

/// From the loosest binding to the tightest.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Precedence {
    Conditional,
    Or,
    And,
    Relation,
    Sum,
    Product,
    Unary,
    Member,
}

pub fn format_expression(expression: &IdedExpr) -> String {
    format_operand(expression, Precedence::Conditional)
}

/// Adds parentheses if `expression` binds more loosely than `precedence_min`.
fn format_operand(expression: &IdedExpr, precedence_min: Precedence) -> String {
    let (text, precedence) = format_node(&expression.expr);
    if precedence < precedence_min { format!("({text})") } else { text }
}

fn format_receiver(expression: &IdedExpr) -> String {
    format_operand(expression, Precedence::Member)
}

fn format_node(node: &Expr) -> (String, Precedence) {
    let text = match node {
        Expr::Call(call) => return format_call(call),
        Expr::Literal(literal) => {
            let text = format_literal(literal);
            if text.starts_with('-') {
                return (text, Precedence::Unary);
            }
            text
        }
        Expr::Ident(name) => name.clone(),
        Expr::Select(select) => {
            let path =
                format!("{}.{}", format_receiver(&select.operand), format_field(&select.field));
            if select.test { format!("has({path})") } else { path }
        }
        Expr::List(list) => {
            let elements = list.elements.iter().enumerate().map(|(index, element)| {
                format_element(element, list.optional_indices.contains(&index))
            });
            format!("[{}]", join_with_commas(elements))
        }
        Expr::Map(map) => {
            let entries = map.entries.iter().map(|entry| match &entry.expr {
                EntryExpr::MapEntry(entry) => {
                    let key = format_element(&entry.key, entry.optional);
                    format!("{key}: {}", format_expression(&entry.value))
                }
                EntryExpr::StructField(_) => unreachable!("`compile` rejects message fields"),
            });
            format!("{{{}}}", join_with_commas(entries))
        }
        Expr::Comprehension(comprehension) => format_comprehension(comprehension),
        Expr::Struct(_) | Expr::Unspecified => unreachable!("`compile` rejects messages"),
    };
    (text, Precedence::Member)
}

fn format_call(call: &CallExpr) -> (String, Precedence) {
    use Precedence::{Conditional, Member, Or, Unary};
    match (call.func_name.as_str(), call.args.as_slice()) {
        (op::CONDITIONAL, [condition, if_true, if_false]) => {
            let condition = format_operand(condition, Or);
            let if_true = format_operand(if_true, Or);
            (format!("{condition} ? {if_true} : {}", format_expression(if_false)), Conditional)
        }
        (op::LOGICAL_NOT, [operand]) => (format!("!{}", format_receiver(operand)), Unary),
        (op::NEGATE, [operand]) => (format!("-{}", format_receiver(operand)), Unary),
        (name @ (op::INDEX | op::OPT_INDEX), [receiver, key]) => {
            let key = format_element(key, name == op::OPT_INDEX);
            (format!("{}[{key}]", format_receiver(receiver)), Member)
        }
        (op::OPT_SELECT, [receiver, field])
            if let Expr::Literal(LiteralValue::String(field)) = &field.expr =>
        {
            (format!("{}.?{}", format_receiver(receiver), format_field(field)), Member)
        }
        (name, [left, right])
            if let Some((symbol, precedence, right_min)) = find_operator(name) =>
        {
            let left = format_operand(left, precedence);
            (format!("{left} {symbol} {}", format_operand(right, right_min)), precedence)
        }
        (name, arguments) => {
            let receiver = call.target.as_deref().map(|target| format_receiver(target) + ".");
            let arguments = join_with_commas(arguments.iter().map(format_expression));
            (format!("{}{name}({arguments})", receiver.unwrap_or_default()), Member)
        }
    }
}

/// Returns a binary operator's symbol, its precedence, and the minimum for its right operand.
fn find_operator(name: &str) -> Option<(&'static str, Precedence, Precedence)> {
    use Precedence::{And, Or, Product, Relation, Sum, Unary};
    Some(match name {
        op::LOGICAL_OR => ("||", Or, Or),
        op::LOGICAL_AND => ("&&", And, And),
        op::EQUALS => ("==", Relation, Sum),
        op::NOT_EQUALS => ("!=", Relation, Sum),
        op::LESS => ("<", Relation, Sum),
        op::LESS_EQUALS => ("<=", Relation, Sum),
        op::GREATER => (">", Relation, Sum),
        op::GREATER_EQUALS => (">=", Relation, Sum),
        op::IN => ("in", Relation, Sum),
        op::ADD => ("+", Sum, Product),
        op::SUBSTRACT => ("-", Sum, Product),
        op::MULTIPLY => ("*", Product, Unary),
        op::DIVIDE => ("/", Product, Unary),
        op::MODULO => ("%", Product, Unary),
        _ => return None,
    })
}

/// Recovers the macro call from the step of its expansion.
fn format_comprehension(comprehension: &ComprehensionExpr) -> String {
    let variable = &comprehension.iter_var;
    let (name, arguments) = match split_call(&comprehension.loop_step) {
        Some((op::LOGICAL_AND, [_, predicate])) => ("all", vec![predicate]),
        Some((op::LOGICAL_OR, [_, predicate])) => ("exists", vec![predicate]),
        Some((op::CONDITIONAL, [predicate, step, _])) => match find_appended_element(step) {
            None => ("exists_one", vec![predicate]),
            Some(element) if matches!(&element.expr, Expr::Ident(name) if name == variable) => {
                ("filter", vec![predicate])
            }
            Some(element) => ("map", vec![predicate, element]),
        },
        _ if let Some(element) = find_appended_element(&comprehension.loop_step) => {
            ("map", vec![element])
        }
        _ => unreachable!("the parser expands only the list macros to comprehensions"),
    };
    let arguments = join_with_commas(arguments.into_iter().map(format_expression));
    format!("{}.{name}({variable}, {arguments})", format_receiver(&comprehension.iter_range))
}

/// Returns `element` from `accumulator + [element]`.
fn find_appended_element(step: &IdedExpr) -> Option<&IdedExpr> {
    match split_call(step)? {
        (op::ADD, [_, appended]) if let Expr::List(list) = &appended.expr => list.elements.first(),
        _ => None,
    }
}

fn split_call(expression: &IdedExpr) -> Option<(&str, &[IdedExpr])> {
    let Expr::Call(call) = &expression.expr else { return None };
    Some((&call.func_name, &call.args))
}

fn format_element(element: &IdedExpr, is_optional: bool) -> String {
    format!("{}{}", if is_optional { "?" } else { "" }, format_expression(element))
}

fn format_field(name: &str) -> String {
    let name = name.trim_matches('`');
    let is_identifier = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
        && !name.starts_with(|character: char| character.is_ascii_digit())
        && !matches!(name, "in" | "true" | "false" | "null");
    if is_identifier { name.to_owned() } else { format!("`{name}`") }
}

fn format_literal(literal: &LiteralValue) -> String {
    match literal {
        LiteralValue::Null => "null".to_owned(),
        LiteralValue::Boolean(value) => (**value).to_string(),
        LiteralValue::Int(value) => (**value).to_string(),
        LiteralValue::UInt(value) => format!("{}u", **value),
        LiteralValue::Double(value) if value.fract() == 0.0 => format!("{:.1}", **value),
        LiteralValue::Double(value) => (**value).to_string(),
        LiteralValue::String(text) => quote_text(text),
        LiteralValue::Bytes(_) => unreachable!("`compile` rejects bytes"),
    }
}

fn quote_text(text: &str) -> String {
    let mut quoted = String::from('"');
    for character in text.chars() {
        match character {
            '"' | '\\' => quoted.extend(['\\', character]),
            _ if character.is_ascii_control() => quoted += &format!("\\u{:04x}", character as u32),
            _ => quoted.push(character),
        }
    }
    quoted + "\""
}

fn join_with_commas(parts: impl Iterator<Item = String>) -> String {
    parts.collect::<Vec<_>>().join(", ")
}

#[cfg(test)]
mod tests {
    use crate::Expr;

    /// The expected texts are stored in users' stores, and must never change.
    #[test]
    fn canonical_text_ignores_only_formatting() {
        for (text, expected) in [
            ("( event . id ) // the id\n", "event.id"),
            ("[ event.a,'b' , ?event.?c, ]", r#"[event.a, "b", ?event.?c]"#),
            ("{'a':1,?'b':event[?'b'],}", r#"{"a": 1, ?"b": event[?"b"]}"#),
            (r#"r'a\b' + '"' + 'ก  \n'"#, r#""a\\b" + "\"" + "ก  \u000a""#),
            ("(1+(2*3))-4", "1 + 2 * 3 - 4"),
            ("(1+2)*3-(4-5)", "(1 + 2) * 3 - (4 - 5)"),
            ("1/(2%3)", "1 / (2 % 3)"),
            (
                "[1,1u,1.0,1.50,-(1),-(-1),(-1).string()]",
                "[1, 1u, 1.0, 1.5, -1, -(-1), (-1).string()]",
            ),
            ("event.a&&(event.b&&event.c)&&event.d", "event.a && event.b && event.c && event.d"),
            (
                "(event.a||event.b)&&!(event.c in[null])",
                "(event.a || event.b) && !(event.c in [null])",
            ),
            ("(1<2)!=(3>=4)", "1 < 2 != (3 >= 4)"),
            ("(true)?(true?1:2):(false?3:4)", "true ? (true ? 1 : 2) : false ? 3 : 4"),
            (
                "has((event).a)==(sha256((event['a'])).size()<=0)",
                r#"has(event.a) == (sha256(event["a"]).size() <= 0)"#,
            ),
            ("event.all(x,x&&true)", "event.all(x, x && true)"),
            ("event.exists(y,(y>1))", "event.exists(y, y > 1)"),
            ("event.exists_one(x,x)", "event.exists_one(x, x)"),
            ("(event+[1]).filter(x,x).map(x,[x])", "(event + [1]).filter(x, x).map(x, [x])"),
            ("event.map(x,x>1,x*2)", "event.map(x, x > 1, x * 2)"),
        ] {
            for spelling in [text, expected] {
                assert_eq!(Expr::compile_text(spelling).unwrap().to_canonical_text(), expected);
            }
        }
    }
}
