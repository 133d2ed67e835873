//! Nests a statement's tokens by their parentheses, brackets and CASE expressions.

use super::lexer::{SqlToken, TokenKind};

/// Opening tokens beyond this depth stay plain tokens, which bounds the recursion of every visitor.
const DEPTH_MAX: usize = 64;

/// A token, or a group that `token` opens.
pub(super) struct TokenNode<'a> {
    pub token: &'a SqlToken<'a>,
    /// Without the closing token.
    pub children: Vec<TokenNode<'a>>,
}

pub(super) fn build_tree<'a>(tokens: &'a [SqlToken<'a>]) -> Vec<TokenNode<'a>> {
    read_nodes(&mut tokens.iter(), None, 0)
}

fn read_nodes<'a>(
    tokens: &mut impl Iterator<Item = &'a SqlToken<'a>>,
    closer: Option<&str>,
    depth: usize,
) -> Vec<TokenNode<'a>> {
    let mut nodes = Vec::new();
    while let Some(token) = tokens.next()
        && !closer.is_some_and(|closer| token.is_text(closer))
    {
        let delimiters = [("(", ")"), ("[", "]"), ("case", "end")];
        let children = match delimiters.iter().find(|(opener, _)| token.is_text(opener)) {
            Some((_, closer)) if depth < DEPTH_MAX => read_nodes(tokens, Some(closer), depth + 1),
            _ => Vec::new(),
        };
        nodes.push(TokenNode { token, children });
    }
    nodes
}

impl<'a> TokenNode<'a> {
    pub fn is_text(&self, text: &str) -> bool {
        self.token.is_text(text)
    }

    pub fn is_any(&self, texts: &[&str]) -> bool {
        texts.iter().any(|text| self.is_text(text))
    }

    pub fn is_name(&self) -> bool {
        matches!(self.token.kind, TokenKind::Word | TokenKind::QuotedName)
    }

    pub fn is_parameter(&self) -> bool {
        self.token.kind == TokenKind::Parameter
    }

    /// Returns the name in lower case, without its quotes.
    pub fn normalize_name(&self) -> String {
        self.token.text.trim_matches(['`', '"', '[', ']']).to_lowercase()
    }

    /// Returns the comma-separated elements of a group.
    pub fn list_elements(&self) -> Vec<&[TokenNode<'a>]> {
        self.children.split(|node| node.is_text(",")).collect()
    }
}

/// Splits off a leading `name` or `qualifier.name`, which is empty if there is none.
pub(super) fn split_name<'n, 'a>(
    nodes: &'n [TokenNode<'a>],
) -> (&'n [TokenNode<'a>], &'n [TokenNode<'a>]) {
    let mut length = usize::from(nodes.first().is_some_and(TokenNode::is_name));
    while length > 0
        && matches!(&nodes[length..], [dot, name, ..] if dot.is_text(".") && name.is_name())
    {
        length += 2;
    }
    nodes.split_at(length)
}

/// Returns what follows `texts`, if `nodes` begins with them.
pub(super) fn strip_prefix<'n, 'a>(
    nodes: &'n [TokenNode<'a>],
    texts: &[&str],
) -> Option<&'n [TokenNode<'a>]> {
    let (prefix, rest) = nodes.split_at_checked(texts.len())?;
    prefix.iter().zip(texts).all(|(node, text)| node.is_text(text)).then_some(rest)
}
