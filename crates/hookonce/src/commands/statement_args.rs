//! The CSV and xlsx parsing flags, shared by `import` and `reconcile`.

use hookonce_bank_statement::{DecimalMark, ReadOptions};

#[derive(clap::Args)]
pub struct StatementArgs {
    /// The encoding of a CSV file, such as windows-874 [default: UTF-8]
    #[arg(long)]
    encoding: Option<String>,
    /// The sheet of a workbook, where several have the columns
    #[arg(long)]
    sheet: Option<String>,
    /// `point` (1,234.50) or `comma` (1.234,50), if the file's decimal mark is ambiguous
    #[arg(long, value_name = "MARK")]
    decimal: Option<DecimalMark>,
    /// Skip rows that have no key
    #[arg(long)]
    skip_keyless: bool,
}

impl StatementArgs {
    /// `key` is the heading of the keys' column.
    pub fn build_request(&self, key: &str) -> ReadOptions {
        ReadOptions {
            encoding: self.encoding.clone(),
            sheet: self.sheet.clone(),
            decimal_mark: self.decimal,
            skip_keyless: self.skip_keyless,
            ..ReadOptions::new(key)
        }
    }
}
