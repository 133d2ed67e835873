//! A minimal lexer that distinguishes code from quoted text and comments in each dialect.

use super::Dialect::{self, MySql, Postgres, Sqlite};
use super::StatementError::{self, ExecutableComment, Placeholder, Unclosed};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum TokenKind {
    Word,
    QuotedName,
    Parameter,
    Trivia,
    Other,
}

pub(super) struct SqlToken<'a> {
    pub kind: TokenKind,
    pub text: &'a str,
    pub start: usize,
}

impl SqlToken<'_> {
    pub fn is_text(&self, text: &str) -> bool {
        self.text.eq_ignore_ascii_case(text)
    }

    pub fn get_end_offset(&self) -> usize {
        self.start + self.text.len()
    }
}

/// Returns the tokens of `sql`, without whitespace and comments.
pub(super) fn tokenize_sql(
    sql: &str,
    dialect: Dialect,
) -> Result<Vec<SqlToken<'_>>, StatementError> {
    let mut tokens = Vec::<SqlToken>::new();
    let mut start = 0;
    let mut bracket_depth = 0;
    while start < sql.len() {
        let (mut kind, length) = scan_token(&sql[start..], dialect)?;
        // In `list[low:high]` the colon follows a value, so it cannot start a parameter.
        let follows_value = |previous: &SqlToken| {
            previous.get_end_offset() == start && previous.kind != TokenKind::Other
        };
        if kind == TokenKind::Parameter
            && bracket_depth > 0
            && tokens.last().is_some_and(follows_value)
        {
            kind = TokenKind::Other;
        }
        let token = SqlToken { kind, text: &sql[start..start + length], start };
        bracket_depth += i32::from(token.is_text("[")) - i32::from(token.is_text("]"));
        if kind != TokenKind::Trivia {
            tokens.push(token);
        }
        start += length;
    }
    Ok(tokens)
}

/// The kind and length of the token with which `rest` begins.
fn scan_token(rest: &str, dialect: Dialect) -> Result<(TokenKind, usize), StatementError> {
    let find_line_end = || rest.find('\n').unwrap_or(rest.len());
    let find_word_end =
        |skip: usize| skip + rest.bytes().skip(skip).take_while(|&byte| is_word_byte(byte)).count();
    Ok(match (rest.as_bytes(), dialect) {
        ([byte, ..], _) if byte.is_ascii_whitespace() => (TokenKind::Trivia, 1),
        ([b'-', b'-', after, ..], MySql) if !after.is_ascii_whitespace() => (TokenKind::Other, 1),
        ([b'-', b'-', ..], _) | ([b'#', ..], MySql) => (TokenKind::Trivia, find_line_end()),
        ([b'/', b'*', b'!', ..] | [b'/', b'*', b'M', b'!', ..], MySql) => {
            return Err(ExecutableComment);
        }
        ([b'/', b'*', ..], _) => {
            (TokenKind::Trivia, scan_block_comment(rest.as_bytes(), dialect == Postgres)?)
        }
        ([b'e' | b'E', b'\'', ..], Postgres) => {
            (TokenKind::Other, 1 + scan_quoted_text(&rest[1..], true)?)
        }
        ([b'\'', ..], _) => (TokenKind::Other, scan_quoted_text(rest, dialect == MySql)?),
        ([b'"', ..], _) => (TokenKind::QuotedName, scan_quoted_text(rest, dialect == MySql)?),
        ([b'`', ..], MySql | Sqlite) => (TokenKind::QuotedName, scan_quoted_text(rest, false)?),
        ([b'[', ..], Sqlite) => {
            (TokenKind::QuotedName, 1 + rest.find(']').ok_or(Unclosed("a `[`"))?)
        }
        ([b':', b':', ..], _) => (TokenKind::Other, 2),
        ([b'?', ..], MySql | Sqlite)
        | ([b'$' | b'@', ..], Sqlite)
        | ([b'$', b'0'..=b'9', ..], Postgres) => {
            return Err(Placeholder(rest[..find_word_end(1)].to_owned()));
        }
        ([b':', first, ..], _) if is_word_byte(*first) && !matches!(first, b'0'..=b'9' | b'$') => {
            (TokenKind::Parameter, find_word_end(1))
        }
        ([b'$', ..], Postgres) => (TokenKind::Other, scan_dollar_quoted_text(rest)?),
        ([byte, ..], _) if is_word_byte(*byte) => (TokenKind::Word, find_word_end(0)),
        _ => (TokenKind::Other, 1),
    })
}

fn is_word_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'$') || !byte.is_ascii()
}

fn scan_quoted_text(rest: &str, backslash_escapes: bool) -> Result<usize, StatementError> {
    let bytes = rest.as_bytes();
    let quote = bytes[0];
    let mut offset = 1;
    while let Some(&byte) = bytes.get(offset) {
        let doubled = byte == quote && bytes.get(offset + 1) == Some(&quote);
        if byte == quote && !doubled {
            return Ok(offset + 1);
        }
        offset += if doubled || (backslash_escapes && byte == b'\\') { 2 } else { 1 };
    }
    Err(Unclosed("a quote"))
}

fn scan_block_comment(rest: &[u8], allows_nesting: bool) -> Result<usize, StatementError> {
    let mut depth = 1;
    let mut offset = 2;
    while depth > 0 {
        match rest.get(offset..offset + 2).ok_or(Unclosed("a comment"))? {
            b"*/" => (depth, offset) = (depth - 1, offset + 2),
            b"/*" if allows_nesting => (depth, offset) = (depth + 1, offset + 2),
            _ => offset += 1,
        }
    }
    Ok(offset)
}

fn scan_dollar_quoted_text(rest: &str) -> Result<usize, StatementError> {
    let name_length =
        rest.bytes().skip(1).take_while(|&byte| byte != b'$' && is_word_byte(byte)).count();
    if rest.as_bytes().get(1 + name_length) != Some(&b'$') {
        return Err(Placeholder(rest[..=name_length].to_owned()));
    }
    let (tag, after) = rest.split_at(name_length + 2);
    Ok(2 * tag.len() + after.find(tag).ok_or(Unclosed("a dollar quote"))?)
}
