//! Extracts the names that the MySQL destination needs from a statement's tokens, without a parser.

use super::lexer::{SqlToken, TokenKind};

/// The names between the statement's own verb and the clause that follows its tables, and those before a `(`.
pub fn list_target_names(tokens: &[SqlToken]) -> Vec<String> {
    let mut depth = 0;
    let outermost = tokens.iter().filter(|token| {
        depth += i32::from(token.is_text("(")) - i32::from(token.is_text(")"));
        depth == 0
    });
    outermost
        .skip_while(|token| !is_any(token, &["insert", "replace", "update", "delete", "select"]))
        .take_while(|token| !is_any(token, &["select", "set", "values", "where"]))
        .skip(1)
        .chain(tokens.windows(2).filter(|pair| pair[1].is_text("(")).map(|pair| &pair[0]))
        .filter(|token| is_name(token))
        .map(|token| token.text.trim_matches(['`', '"', '[', ']']).to_lowercase())
        .collect()
}

fn is_any(token: &SqlToken, words: &[&str]) -> bool {
    words.iter().any(|word| token.is_text(word))
}

fn is_name(token: &SqlToken) -> bool {
    matches!(token.kind, TokenKind::Word | TokenKind::QuotedName)
}
