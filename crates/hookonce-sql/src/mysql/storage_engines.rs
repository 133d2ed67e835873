//! A write to a MyISAM, Aria or MEMORY table is not rolled back, so it could be applied twice.

use std::collections::BTreeSet;

use mysql_async::Conn;
use mysql_async::prelude::Queryable;

use crate::session::SqlSessionError;

/// Fails if one of `names` is a non-transactional table, or reaches one through a view, trigger or
/// function.
///
/// Definitions are searched for names, not parsed, so a table that they only read is also rejected.
pub(super) async fn require_transactions(
    connection: &mut Conn,
    names: &[String],
) -> Result<(), SqlSessionError> {
    let mut names: BTreeSet<_> = names.iter().cloned().collect();
    let mut searched_count = 0;
    while names.len() > searched_count {
        searched_count = names.len();
        let list = names
            .iter()
            .map(|name| format!("x'{}'", hex::encode(name)))
            .collect::<Vec<_>>()
            .join(",");
        let build_name_filter = |schema: &str, name: &str| {
            format!(
                "({schema} = DATABASE() OR LOWER({schema}) IN ({list})) AND LOWER({name}) IN ({list})"
            )
        };
        let select_unsafe_table = format!(
            "SELECT t.table_name, t.engine FROM information_schema.tables t
             JOIN information_schema.engines e ON e.engine = t.engine
             WHERE e.transactions <> 'YES' AND {}",
            build_name_filter("t.table_schema", "t.table_name"),
        );
        if let Some((table, engine)) =
            connection.query_first::<(String, String), _>(select_unsafe_table).await?
        {
            return Err(SqlSessionError::Rejected(format!(
                "the table {table} uses {engine}, which has no transactions, so an effect could happen twice; \
                 run ALTER TABLE {table} ENGINE = InnoDB"
            )));
        }
        let definitions = format!(
            "SELECT view_definition FROM information_schema.views WHERE {}
             UNION ALL SELECT action_statement FROM information_schema.triggers WHERE {}
             UNION ALL SELECT routine_definition FROM information_schema.routines WHERE {}",
            build_name_filter("table_schema", "table_name"),
            build_name_filter("event_object_schema", "event_object_table"),
            build_name_filter("routine_schema", "routine_name"),
        );
        let definitions: Vec<Option<String>> = connection.query(definitions).await?;
        names.extend(definitions.iter().flatten().flat_map(|text| split_identifiers(text)));
    }
    Ok(())
}

fn split_identifiers(text: &str) -> impl Iterator<Item = String> {
    let is_separator = |character: char| {
        character.is_ascii() && !character.is_ascii_alphanumeric() && !"_$".contains(character)
    };
    text.split(is_separator).filter(|word| !word.is_empty()).map(str::to_lowercase)
}
