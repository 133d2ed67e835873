//! `verify`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Context;
use hookonce_core::source::{Request, SigningKeys};
use jiff::Timestamp;
use reqwest::Method;
use reqwest::header::{HeaderName, HeaderValue};

use super::sender_args::{self, SenderArgs};
use crate::output::print_line;

#[derive(clap::Args)]
pub struct VerifyArgs {
    #[command(flatten)]
    sender: SenderArgs,
    /// The request's body, byte for byte; `-` reads standard input
    #[arg(long, value_name = "FILE")]
    body: PathBuf,
    /// One of the request's headers; repeat it for each
    #[arg(long, short = 'H', value_name = "'K: V'", value_parser = sender_args::parse_header)]
    header: Vec<(HeaderName, HeaderValue)>,
    /// The URL registered with a provider that signs it
    #[arg(long)]
    url: Option<String>,
    /// When the request arrived, in Unix seconds [default: now]
    #[arg(long, value_name = "UNIX")]
    now: Option<i64>,
}

impl VerifyArgs {
    pub fn run_command(self, file: &Path) -> anyhow::Result<ExitCode> {
        let source = self.sender.build_source(file, self.url.clone(), None)?;
        let now = self.now.map_or(Ok(Timestamp::now()), Timestamp::from_second);
        let now = now.ok().context("--now counts seconds, not milliseconds")?;
        let request = Request {
            method: &Method::POST,
            query: self.url.as_ref().and_then(|url| url.split_once('?')).map_or("", |url| url.1),
            headers: &self.header.into_iter().collect(),
            body: &sender_args::read_file_or_stdin(&self.body)?.into(),
        };
        let Err(error) = source.verify_signature(&request, &SigningKeys::default(), now) else {
            print_line!("valid");
            return Ok(ExitCode::SUCCESS);
        };
        let cause = source.diagnose_rejection(&request, &error, now);
        eprintln!("invalid: {}", cause.unwrap_or_else(|| error.to_string()));
        if error.get_reason() == "clock_skew" {
            eprintln!("For a request that you saved earlier, give its time with --now.");
        }
        Ok(ExitCode::FAILURE)
    }
}
