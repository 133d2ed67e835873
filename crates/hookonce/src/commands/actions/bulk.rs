//! Bulk actions by filter: count the matches, confirm, then apply the action to the counted items only.

use std::process::ExitCode;

use anyhow::ensure;
use hookonce_admin::api::bulk::{BulkProgress, BulkRequest};
use indicatif::ProgressBar;
use serde::Serialize;

use crate::client::AdminClient;
use crate::commands::terminal;
use crate::output::{OutputFormat, escape_control_characters, print_json, print_line};

#[derive(clap::Args, Clone, Copy)]
pub struct BulkActionArgs {
    /// Show what matches, without changing anything
    #[arg(long, visible_alias = "dry-run", conflicts_with = "yes")]
    pub preview: bool,
    /// Skip the confirmation prompt
    #[arg(long, short)]
    pub yes: bool,
    #[command(flatten)]
    pub format: OutputFormat,
}

impl BulkActionArgs {
    /// `item_label` names what `filter` matches, such as `dead deliveries`. Fails if any item is rejected.
    pub async fn run_bulk_action<F: Default + Serialize, O: Default + Serialize>(
        self,
        client: &AdminClient,
        path: &[&str],
        item_label: &str,
        filter: F,
        options: O,
    ) -> anyhow::Result<ExitCode> {
        let verb = path[path.len() - 1];
        let mut bulk = BulkRequest { filter, options, preview: true, cursor: None };
        let spinner = terminal::create_spinner("counting");
        let mut total = post_until_complete(client, path, &mut bulk, spinner).await?;
        if !self.preview {
            if !self.yes {
                total
                    .notes
                    .iter()
                    .for_each(|note| eprintln!("{}", escape_control_characters(note)));
            }
            self.request_confirmation(
                &format!("{verb} {} {item_label}", total.matched),
                total.matched,
            )?;
            (bulk.preview, bulk.cursor) = (false, Some(total.start));
            let progress_bar = terminal::create_progress_bar(verb, total.matched as u64);
            total = post_until_complete(client, path, &mut bulk, progress_bar).await?;
        }
        match (self.format.json, self.preview) {
            (true, _) => print_json(&total)?,
            (_, true) => print_line!("{} {item_label} match", total.matched),
            _ => {
                total
                    .refusals
                    .iter()
                    .for_each(|cause| eprintln!("{}", escape_control_characters(cause)));
                let BulkProgress { matched, done, refused, made, .. } = total;
                let created_suffix =
                    if made > 0 { format!(", {made} deliveries made") } else { String::new() };
                print_line!(
                    "{matched} {item_label} matched: {done} done, {refused} refused{created_suffix}"
                );
            }
        }
        total.notes.iter().filter(|_| !self.format.json).for_each(|note| print_line!("{note}"));
        Ok(if total.refused == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }

    pub fn request_confirmation(self, question: &str, matched: usize) -> anyhow::Result<()> {
        if self.yes || matched == 0 {
            return Ok(());
        }
        ensure!(terminal::is_interactive(), "this would {question}; add --yes to do it");
        terminal::prompt_for_confirmation(&format!("{question}?"))
    }
}

async fn post_until_complete<F: Default + Serialize, O: Default + Serialize>(
    client: &AdminClient,
    path: &[&str],
    bulk: &mut BulkRequest<F, O>,
    bar: ProgressBar,
) -> anyhow::Result<BulkProgress> {
    let mut total = BulkProgress::default();
    loop {
        bar.set_position(total.matched as u64);
        total.merge_progress(client.post_json(path, bulk).await?);
        bulk.cursor = total.next.take();
        if bulk.cursor.is_none() {
            return Ok(total);
        }
    }
}
