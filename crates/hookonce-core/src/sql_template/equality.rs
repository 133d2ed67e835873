//! Finds what each parameter is tested for equality with. MySQL compares text with a number as
//! floats, so 1042 would equal '01042' unless the number is bound as text.

use std::collections::HashMap;

use super::lexer::TokenKind;
use super::tree::{TokenNode, split_name, strip_prefix};

const OPERATORS: [&[&str]; 4] = [&["<", "=", ">"], &["<", ">"], &["!", "="], &["="]];
const CONDITION_OPENERS: &[&str] =
    &["where", "on", "having", "when", "then", "else", "and", "or", "xor", "not", "select"];
const TEXT_FUNCTIONS: &[&str] = &[
    "concat",
    "concat_ws",
    "json_unquote",
    "left",
    "lower",
    "lpad",
    "ltrim",
    "replace",
    "right",
    "rtrim",
    "substr",
    "substring",
    "substring_index",
    "trim",
    "upper",
];

/// The other operand of an equality test in which a parameter is a whole operand.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Comparand {
    /// A column, or an expression of type text. Either is compared exactly with a number bound as text.
    ColumnOrText,
    /// A subquery or function, which is compared with text as a float if it returns a number.
    UnknownType,
}

/// By the offset of the parameter in the statement.
type Comparands = HashMap<usize, Comparand>;

pub(super) fn find_comparands(nodes: &[TokenNode]) -> Comparands {
    let mut comparands = Comparands::new();
    visit_nodes(nodes, false, &mut comparands);
    comparands
}

fn visit_nodes(nodes: &[TokenNode], is_nested: bool, comparands: &mut Comparands) {
    let mut starts_condition = is_nested;
    for (index, node) in nodes.iter().enumerate() {
        if starts_condition {
            visit_condition(&nodes[index..], comparands);
        }
        if node.is_text("case") {
            visit_case(&node.children, comparands);
        }
        visit_nodes(&node.children, true, comparands);
        // Outside parentheses, a comma precedes an assignment.
        starts_condition = node.is_any(CONDITION_OPENERS) || (is_nested && node.is_text(","));
    }
}

fn visit_condition(nodes: &[TokenNode], comparands: &mut Comparands) {
    let (left, rest) = split_operand(nodes);
    if let Some(rest) = OPERATORS.iter().find_map(|operator| strip_prefix(rest, operator)) {
        if let Some(right) = read_last_operand(rest) {
            pair_operands(left, right, comparands);
        }
    } else if let Some(rest @ [list, ..]) =
        strip_prefix(rest, &["in"]).or(strip_prefix(rest, &["not", "in"]))
    {
        if is_subquery(list) {
            return pair_operands(left, &rest[..1], comparands);
        }
        for element in list.list_elements().into_iter().filter_map(read_last_operand) {
            pair_operands(left, element, comparands);
        }
    }
}

/// `CASE subject WHEN value THEN …` tests `subject = value`.
fn visit_case(nodes: &[TokenNode], comparands: &mut Comparands) {
    let mut operands = nodes.split(|node| node.is_text("when")).map(read_last_operand);
    if let Some(Some(subject)) = operands.next() {
        operands.flatten().for_each(|value| pair_operands(subject, value, comparands));
    }
}

fn pair_operands(left: &[TokenNode], right: &[TokenNode], comparands: &mut Comparands) {
    if let ([left_row], [right_row]) = (left, right)
        && [left_row, right_row].iter().all(|row| row.is_text("(") && !is_subquery(row))
    {
        for (left, right) in left_row.list_elements().into_iter().zip(right_row.list_elements()) {
            if let Some((left, right)) = read_last_operand(left).zip(read_last_operand(right)) {
                pair_operands(left, right, comparands);
            }
        }
        return;
    }
    for (operand, other) in [(left, right), (right, left)] {
        if let Some(comparand) = classify_operand(other) {
            mark_parameters(operand, comparand, comparands);
        }
    }
}

fn mark_parameters(operand: &[TokenNode], comparand: Comparand, comparands: &mut Comparands) {
    match operand {
        [parameter] if parameter.is_parameter() => {
            comparands.insert(parameter.token.start, comparand);
        }
        [group] => mark_parameters(&group.children, comparand, comparands),
        [function, arguments] if function.is_any(&["coalesce", "ifnull"]) => {
            for argument in arguments.list_elements() {
                mark_parameters(argument, Comparand::UnknownType, comparands);
            }
        }
        _ => {}
    }
}

fn classify_operand(operand: &[TokenNode]) -> Option<Comparand> {
    match split_name(operand) {
        ([], [group]) if is_subquery(group) => Some(Comparand::UnknownType),
        ([], [group]) => classify_operand(read_last_operand(&group.children)?),
        ([], _) => None,
        ([function], [_]) if function.is_any(TEXT_FUNCTIONS) => Some(Comparand::ColumnOrText),
        // A JSON number never equals a JSON string.
        ([function], [_]) if function.is_any(&["json_extract", "cast", "convert"]) => None,
        (_, [_]) => Some(Comparand::UnknownType),
        _ => Some(Comparand::ColumnOrText),
    }
}

/// Splits off a parameter, a group, a column, a call or `column->>'path'`.
fn split_operand<'n, 'a>(nodes: &'n [TokenNode<'a>]) -> (&'n [TokenNode<'a>], &'n [TokenNode<'a>]) {
    let (name, rest) = split_name(nodes);
    let suffix_length = match rest {
        [first, ..] if first.is_text("(") || (name.is_empty() && first.is_parameter()) => 1,
        _ if strip_prefix(rest, &["-", ">", ">"]).is_some_and(|path| !path.is_empty()) => 4,
        _ => 0,
    };
    nodes.split_at(name.len() + suffix_length)
}

/// Returns the leading operand, unless an operator follows it.
fn read_last_operand<'n, 'a>(nodes: &'n [TokenNode<'a>]) -> Option<&'n [TokenNode<'a>]> {
    let (operand, rest) = split_operand(nodes);
    let ends_condition = |next: &TokenNode| {
        next.is_text(",") || (next.token.kind == TokenKind::Word && !next.is_any(&["div", "mod"]))
    };
    rest.first().is_none_or(ends_condition).then_some(operand)
}

fn is_subquery(node: &TokenNode) -> bool {
    node.children.first().is_some_and(|first| first.is_any(&["select", "with"]))
}
