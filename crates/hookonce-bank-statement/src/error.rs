/// Why a file cannot be read unambiguously.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error("the file is over the limit of {0}; split it by date")]
    TooLarge(&'static str),
    #[error("this is {0}; save it as .xlsx without a password, or as CSV")]
    Format(&'static str),
    #[error("the workbook cannot be read ({0}); save it again as .xlsx or CSV")]
    Workbook(#[from] calamine::XlsxError),
    #[error("`{0}` is no known encoding; Thai Windows uses `--encoding windows-874`")]
    UnknownEncoding(String),
    #[error(
        "the file is not UTF-8 text; name its encoding, such as `--encoding windows-874` or `utf-16le`, or save it as CSV UTF-8"
    )]
    NotUtf8,
    #[error("the file is empty")]
    Empty,
    #[error("no column is headed `{wanted}`; the headings seem to be: {found}")]
    NoColumn { wanted: String, found: String },
    #[error("several columns are headed `{0}`; rename all but one")]
    DuplicateColumn(String),
    #[error("{problem}; choose one with `--sheet`: {sheets}")]
    Sheet { problem: &'static str, sheets: String },
    #[error("line {line}: {problem}")]
    Row { line: u64, problem: String },
}

impl Error {
    pub(crate) fn from_line(line: u64, problem: impl Into<String>) -> Self {
        Self::Row { line, problem: problem.into() }
    }

    pub(crate) fn from_value(line: u64, value: &str, problem: &str) -> Self {
        Self::from_line(line, format!("`{}` {problem}", format_excerpt(value)))
    }
}

/// Truncates `text` to 60 characters and replaces control characters, so that it is safe to print.
pub(crate) fn format_excerpt(text: &str) -> String {
    text.chars()
        .take(60)
        .map(|character| if character.is_control() { ' ' } else { character })
        .collect()
}
