//! A route's `sql`: statements with `:name` parameters, validated so that they cannot break their
//! transaction.

mod assignments;
mod deserialization;
mod equality;
mod lexer;
mod target_names;
#[cfg(test)]
mod tests;
mod tree;

use std::fmt;

pub use assignments::{Assignment, ColumnReference};
pub use equality::Comparand;
use lexer::{SqlToken, TokenKind};
use serde::Deserialize;

/// One statement or a list of them, as the settings give them.
#[derive(Clone, Debug, PartialEq)]
pub struct Statements(pub Vec<Statement>);

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Statement {
    pub sql: String,
    #[serde(default)]
    pub rows: ExpectedRows,
}

/// How many rows a statement must match.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ExpectedRows {
    #[default]
    One,
    Any,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Dialect {
    Postgres,
    MySql,
    Sqlite,
}

/// A validated statement, split at its parameters.
#[derive(Debug, PartialEq)]
pub struct CompiledQuery {
    /// The text before, between and after the parameters.
    fragments: Vec<String>,
    /// The name of each placeholder, so a parameter that is used twice appears twice.
    pub parameters: Vec<String>,
    /// For each of `parameters`, the other side of a condition such as `column = :name`.
    pub comparands: Vec<Option<Comparand>>,
    /// For each of `parameters`, the column that stores it.
    pub assignments: Vec<Option<Assignment>>,
    pub rows: ExpectedRows,
    /// Lower-case names that include every table that it writes to and every function that it calls.
    pub target_names: Vec<String>,
    /// Whether it is a REPLACE or has ON DUPLICATE KEY. MySQL counts an overwritten row twice.
    pub overwrites_rows: bool,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum StatementError {
    #[error("there is no statement")]
    Empty,
    #[error("{0} is never closed")]
    Unclosed(&'static str),
    #[error("this text holds several statements; write them as a list: sql = [\"…\", \"…\"]")]
    MultipleStatements,
    #[error("`{0}` is a placeholder that nothing fills; write `:name`, naming a field of `body`")]
    Placeholder(String),
    #[error("a `/*! … */` comment can hide any statement; write its SQL plainly")]
    ExecutableComment,
    #[error(
        "a statement cannot begin with `{0}`; Hookonce opens and commits the transaction itself, \
         and runs only INSERT, UPDATE, DELETE, REPLACE, MERGE, SELECT and WITH inside it"
    )]
    UnsupportedVerb(String),
    #[error(
        "a MySQL procedure can commit without the receipt; make it a function and write `SELECT name(…)`"
    )]
    MySqlCall,
    #[error("CALL reports no rows; write {{ sql = \"…\", rows = \"any\" }}")]
    CallCountsNoRows,
    #[error("statement {0}: {1}")]
    InList(usize, Box<StatementError>),
}

impl Dialect {
    pub fn from_url(url: &str) -> Option<Self> {
        match url.trim().split_once(':')?.0.to_ascii_lowercase().as_str() {
            "postgres" | "postgresql" => Some(Self::Postgres),
            "mysql" | "mariadb" => Some(Self::MySql),
            "sqlite" => Some(Self::Sqlite),
            _ => None,
        }
    }
}

impl Statements {
    pub fn compile_queries(&self, dialect: Dialect) -> Result<Vec<CompiledQuery>, StatementError> {
        match self.0.as_slice() {
            [] => Err(StatementError::Empty),
            [only] => Ok(vec![only.compile_query(dialect)?]),
            list => (list.iter().zip(1..))
                .map(|(statement, number)| {
                    statement
                        .compile_query(dialect)
                        .map_err(|error| StatementError::InList(number, error.into()))
                })
                .collect(),
        }
    }
}

impl Statement {
    pub fn compile_query(&self, dialect: Dialect) -> Result<CompiledQuery, StatementError> {
        let mut tokens = lexer::tokenize_sql(&self.sql, dialect)?;
        while tokens.pop_if(|token| token.is_text(";")).is_some() {}
        let (Some(first), Some(last)) = (tokens.first(), tokens.last()) else {
            return Err(StatementError::Empty);
        };
        self.check_verb(tokens.iter().find(|token| !token.is_text("(")).unwrap_or(first), dialect)?;
        if tokens.iter().any(|token| token.is_text(";")) {
            return Err(StatementError::MultipleStatements);
        }
        let mut fragments = Vec::new();
        let mut parameters = Vec::new();
        let mut fragment_start = first.start;
        let nodes = tree::build_tree(&tokens);
        let mut comparands_by_offset = equality::find_comparands(&nodes);
        let mut assignments_by_offset = assignments::find_assignments(&nodes);
        let mut comparands = Vec::new();
        let mut assignments = Vec::new();
        for token in tokens.iter().filter(|token| token.kind == TokenKind::Parameter) {
            comparands.push(comparands_by_offset.remove(&token.start));
            assignments.push(assignments_by_offset.remove(&token.start));
            fragments.push(self.sql[fragment_start..token.start].to_owned());
            parameters.push(token.text[1..].to_owned());
            fragment_start = token.get_end_offset();
        }
        fragments.push(self.sql[fragment_start..last.get_end_offset()].to_owned());
        let overwrites = first.is_text("replace")
            || tokens.windows(2).any(|pair| pair[0].is_text("duplicate") && pair[1].is_text("key"));
        let targets = target_names::list_target_names(&tokens);
        Ok(CompiledQuery {
            fragments,
            parameters,
            comparands,
            assignments,
            rows: self.rows,
            target_names: targets,
            overwrites_rows: overwrites,
        })
    }

    fn check_verb(&self, verb: &SqlToken, dialect: Dialect) -> Result<(), StatementError> {
        match (verb.text.to_ascii_lowercase().as_str(), dialect, self.rows) {
            ("insert" | "update" | "delete" | "replace" | "merge" | "select" | "with", ..) => {
                Ok(())
            }
            // PostgreSQL itself stops a procedure from ending a transaction that the client began.
            ("call", Dialect::Postgres, ExpectedRows::Any) => Ok(()),
            ("call", Dialect::Postgres, ExpectedRows::One) => Err(StatementError::CallCountsNoRows),
            ("call", Dialect::MySql, _) => Err(StatementError::MySqlCall),
            _ => Err(StatementError::UnsupportedVerb(verb.text.to_owned())),
        }
    }
}

impl CompiledQuery {
    /// The statement for a driver, with `placeholder(n)` in place of parameter `n`, counted from 0.
    pub fn render_sql<P: fmt::Display>(&self, placeholder: impl Fn(usize) -> P) -> String {
        let mut text = self.fragments[0].clone();
        for (index, fragment) in self.fragments[1..].iter().enumerate() {
            text += &placeholder(index).to_string();
            text += fragment;
        }
        text
    }
}
