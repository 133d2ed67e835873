//! Finds the column that each parameter is written to, so that a value which the column would round can be
//! rejected. A parameter inside ROUND, CAST or other arithmetic is not traced: the statement computes that
//! value.

use std::collections::HashMap;

use super::tree::{TokenNode, split_name, strip_prefix};

const MODIFIERS: &[&str] = &[
    "into",
    "only",
    "ignore",
    "low_priority",
    "high_priority",
    "delayed",
    "or",
    "abort",
    "fail",
    "replace",
    "rollback",
];
/// These end a list of assignments or a select list.
const CLAUSES: &[&str] =
    &["where", "from", "returning", "group", "having", "order", "limit", "on", "when", "union"];
const COMPARISONS: &[&str] = &["=", "<", ">", "is", "in", "between", "like"];

/// Where a parameter's value is stored.
#[derive(Clone, Debug, PartialEq)]
pub struct Assignment {
    /// As written in the statement. The column is in the first of them that has it.
    pub tables: Vec<String>,
    pub column: ColumnReference,
    /// The value is multiplied by ten to this power before it is stored, as in `:baht * 100`.
    pub exponent: i64,
}

#[derive(Clone, Debug, PartialEq)]
pub enum ColumnReference {
    /// In lower case.
    Name(String),
    /// From 0, for an INSERT without a column list.
    Index(usize),
}

struct TargetTable {
    text: String,
    /// The alias, or else the unqualified name.
    qualifier: String,
}

#[derive(Default)]
struct AssignmentFinder {
    /// The tables that the current INSERT, UPDATE or MERGE writes to.
    tables: Vec<TargetTable>,
    assignments: HashMap<usize, Assignment>,
}

/// Returns the assignments by the offset of their parameter in the statement.
pub(super) fn find_assignments(nodes: &[TokenNode]) -> HashMap<usize, Assignment> {
    let mut finder = AssignmentFinder::default();
    finder.visit_statement(nodes);
    finder.assignments
}

impl AssignmentFinder {
    fn visit_statement(&mut self, nodes: &[TokenNode]) {
        let mut has_verb = false;
        for (index, node) in nodes.iter().enumerate() {
            let rest = &nodes[index + 1..];
            let follows =
                |word| nodes[..index].last().is_some_and(|previous| previous.is_text(word));
            if !has_verb && node.is_text("(") {
                // A common table expression can write too.
                self.visit_statement(&node.children);
            } else if !has_verb && node.is_any(&["select", "delete"]) {
                return;
            } else if !has_verb && node.is_any(&["insert", "replace", "update", "merge"]) {
                has_verb = true;
                let rest = skip_modifiers(rest);
                if node.is_text("update") {
                    let references = take_until(rest, &["set"])
                        .split(|node| node.is_any(&[",", "join", "straight_join"]));
                    self.tables = references.filter_map(read_table).collect();
                } else {
                    self.tables = read_table(rest).into_iter().collect();
                }
                if node.is_any(&["insert", "replace"]) {
                    self.visit_insert(split_name(rest).1);
                }
            } else if node.is_text("insert") && follows("then") {
                self.visit_insert(rest);
            } else if node.is_text("set") || (node.is_text("update") && follows("key")) {
                self.visit_assignments(rest);
            }
        }
    }

    /// `nodes` follows the table's name.
    fn visit_insert(&mut self, nodes: &[TokenNode]) {
        let header = take_until(nodes, &["values", "value", "select", "with", "set"]);
        let columns = header.iter().enumerate().find_map(|(index, node)| {
            let lists_partitions =
                header[..index].last().is_some_and(|previous| previous.is_text("partition"));
            (node.is_text("(") && !lists_partitions).then(|| node.list_elements())
        });
        for row in list_rows(&nodes[header.len()..]) {
            for (index, value) in row.into_iter().enumerate() {
                let assignment = match &columns {
                    Some(columns) => columns.get(index).and_then(|name| self.resolve_column(name)),
                    None => Some(self.build_assignment(None, ColumnReference::Index(index))),
                };
                self.visit_value(value, assignment);
            }
        }
    }

    fn visit_assignments(&mut self, nodes: &[TokenNode]) {
        for assignment in take_until(nodes, CLAUSES).split(|node| node.is_text(",")) {
            let target = take_until(assignment, &["="]);
            match (target, assignment.get(target.len() + 1..).unwrap_or_default()) {
                ([names], [.., values]) if names.is_text("(") => {
                    for (name, value) in
                        names.list_elements().into_iter().zip(list_row_values(values))
                    {
                        self.visit_value(value, self.resolve_column(name));
                    }
                }
                (name, value) => self.visit_value(value, self.resolve_column(name)),
            }
        }
    }

    fn resolve_column(&self, name: &[TokenNode]) -> Option<Assignment> {
        let (qualifier, column) = match split_name(name) {
            ([column], []) => (None, column),
            ([.., qualifier, _, column], []) => (Some(qualifier.normalize_name()), column),
            _ => return None,
        };
        Some(self.build_assignment(qualifier, ColumnReference::Name(column.normalize_name())))
    }

    fn build_assignment(&self, qualifier: Option<String>, column: ColumnReference) -> Assignment {
        let tables = self
            .tables
            .iter()
            .filter(|table| qualifier.as_ref().is_none_or(|name| *name == table.qualifier));
        Assignment { tables: tables.map(|table| table.text.clone()).collect(), column, exponent: 0 }
    }

    fn visit_value(&mut self, value: &[TokenNode], assignment: Option<Assignment>) {
        let Some(assignment) = assignment else { return };
        for (offset, exponent) in list_stored_parameters(value) {
            self.assignments.insert(offset, Assignment { exponent, ..assignment.clone() });
        }
    }
}

fn read_table(nodes: &[TokenNode]) -> Option<TargetTable> {
    let (name, rest) = split_name(nodes);
    let keywords = [
        "on", "using", "inner", "left", "right", "cross", "natural", "use", "force", "ignore",
        "set", "values", "value", "select",
    ];
    let alias = strip_prefix(rest, &["as"]).unwrap_or(rest).first();
    let alias = alias.filter(|alias| alias.is_name() && !alias.is_any(&keywords));
    let qualifier = alias.or(name.last())?.normalize_name();
    let text: String = name.iter().map(|part| part.token.text).collect();
    (!text.is_empty()).then_some(TargetTable { text, qualifier })
}

/// Returns the values of each row of the VALUES or SELECT with which `source` begins.
fn list_rows<'n, 'a>(source: &'n [TokenNode<'a>]) -> Vec<Vec<&'n [TokenNode<'a>]>> {
    let source = take_until(source, &["duplicate", "conflict", "returning", "when", "set"]);
    if source.iter().any(|node| node.is_text("select")) {
        return source
            .split(|node| node.is_text("select"))
            .skip(1)
            .map(list_selected_values)
            .collect();
    }
    let rows = take_until(source, &["as"]).iter().filter(|node| node.is_text("("));
    rows.map(TokenNode::list_elements).collect()
}

fn list_row_values<'n, 'a>(group: &'n TokenNode<'a>) -> Vec<&'n [TokenNode<'a>]> {
    strip_prefix(&group.children, &["select"])
        .map_or_else(|| group.list_elements(), list_selected_values)
}

/// Stops at a `*`, after which the index of a value is unknown.
fn list_selected_values<'n, 'a>(nodes: &'n [TokenNode<'a>]) -> Vec<&'n [TokenNode<'a>]> {
    let nodes = strip_prefix(nodes, &["distinct"]).unwrap_or(nodes);
    let values = take_until(nodes, CLAUSES).split(|node| node.is_text(","));
    let values = values.take_while(|value| !value.last().is_some_and(|last| last.is_text("*")));
    values
        .map(|value| match value {
            [parameter, alias] if parameter.is_parameter() && alias.is_name() => &value[..1],
            _ => take_until(value, &["as"]),
        })
        .collect()
}

/// Returns the offset and exponent of each parameter whose digits reach the value of `expression`.
fn list_stored_parameters(expression: &[TokenNode]) -> Vec<(usize, i64)> {
    if expression.iter().any(|node| node.is_any(COMPARISONS)) {
        return Vec::new();
    }
    let mut follows_product_operator = false;
    let terms = expression.split(|node| {
        let separates_terms = node.is_any(&["+", "-"]) && !follows_product_operator;
        follows_product_operator = node.is_any(&["*", "/"]);
        separates_terms
    });
    terms.flat_map(list_term_parameters).collect()
}

/// A product counts only if all its factors but one are powers of ten.
fn list_term_parameters(term: &[TokenNode]) -> Vec<(usize, i64)> {
    let operators = term.iter().filter(|node| node.is_any(&["*", "/"]));
    let divisor_flags =
        std::iter::once(false).chain(operators.map(|operator| operator.is_text("/")));
    let mut term_exponent = 0;
    let mut operand = None;
    for (factor, is_divisor) in term.split(|node| node.is_any(&["*", "/"])).zip(divisor_flags) {
        let factor = strip_prefix(factor, &["-"]).unwrap_or(factor);
        match parse_power_of_ten(factor) {
            Some(exponent) if is_divisor => term_exponent -= exponent,
            Some(exponent) => term_exponent += exponent,
            None if is_divisor || operand.is_some() => return Vec::new(),
            None => operand = Some(factor),
        }
    }
    let parameters = operand.into_iter().flat_map(list_operand_parameters);
    parameters.map(|(offset, exponent)| (offset, exponent + term_exponent)).collect()
}

fn list_operand_parameters(operand: &[TokenNode]) -> Vec<(usize, i64)> {
    let results = match operand {
        [parameter] if parameter.is_parameter() => return vec![(parameter.token.start, 0)],
        [value @ .., cast, name] if cast.is_text("::") && name.is_any(&["numeric", "decimal"]) => {
            vec![value]
        }
        [group] if group.is_text("(") => list_row_values(group),
        [case] if case.is_text("case") => {
            let branches = case.children.split(|node| node.is_any(&["then", "else"])).skip(1);
            branches.map(|branch| take_until(branch, &["when"])).collect()
        }
        [function, arguments]
            if function.is_any(&["coalesce", "ifnull", "greatest", "least", "abs"]) =>
        {
            arguments.list_elements()
        }
        [function, arguments] if function.is_text("if") => arguments.list_elements().split_off(1),
        [function, arguments] if function.is_text("nullif") => {
            vec![take_until(&arguments.children, &[","])]
        }
        _ => Vec::new(),
    };
    results.into_iter().flat_map(list_stored_parameters).collect()
}

/// Reads `100`, `100.0` or `0.01`.
fn parse_power_of_ten(literal: &[TokenNode]) -> Option<i64> {
    let text: String = literal.iter().map(|node| node.token.text).collect();
    let (whole, fraction) = text.split_once('.').unwrap_or((&text, ""));
    let digits = format!("{whole}{fraction}");
    let index = digits.find('1').filter(|_| digits.trim_matches('0') == "1")?;
    Some(whole.len() as i64 - 1 - index as i64)
}

fn skip_modifiers<'n, 'a>(nodes: &'n [TokenNode<'a>]) -> &'n [TokenNode<'a>] {
    &nodes[nodes.iter().take_while(|node| node.is_any(MODIFIERS)).count()..]
}

fn take_until<'n, 'a>(nodes: &'n [TokenNode<'a>], words: &[&str]) -> &'n [TokenNode<'a>] {
    &nodes[..nodes.iter().take_while(|node| !node.is_any(words)).count()]
}
