//! `store copy`.

use std::path::{Path, PathBuf};

use anyhow::bail;
use hookonce_core::settings::{Secret, StoreLocation};

use crate::commands::terminal;
use crate::output::{print_line, print_rows};
use crate::settings_file;

#[derive(clap::Args)]
pub struct StoreCopyArgs {
    /// The embedded store's directory. Default: `store` in the settings
    #[arg(long)]
    from: Option<PathBuf>,
    /// The postgres:// URL of an empty store. Default: `store` in the settings
    #[arg(long, env = "HOOKONCE_COPY_TO", hide_env_values = true)]
    to: Option<String>,
}

impl StoreCopyArgs {
    pub async fn run_command(self, file: &Path) -> anyhow::Result<()> {
        let load_location = || settings_file::load_store_location(file);
        let from = self
            .from
            .map_or_else(load_location, |directory| Ok(StoreLocation::Directory(directory)))?;
        let to = self
            .to
            .map_or_else(load_location, |url| Ok(StoreLocation::new(&Secret::new(url), file)))?;
        let StoreLocation::Directory(directory) = from.clone() else {
            bail!("the settings name a PostgreSQL store; give the old folder with --from");
        };
        let StoreLocation::Postgres(url) = to.clone() else {
            bail!("give the new store with --to postgres://…");
        };
        let tables = terminal::run_copy_with_progress(move |on_progress| {
            hookonce_store::copy_store(&directory, &url, on_progress)
        });
        let to_row = |(table, rows): (String, u64)| vec![table, rows.to_string()];
        print_rows(&tables.await?.into_iter().map(to_row).collect::<Vec<_>>())?;

        // Copy the generated admin token, so that its clients keep working after the migration.
        let old_token_file = from.get_token_path(file);
        let new_token_file = to.get_token_path(file);
        if old_token_file.exists() && !new_token_file.exists() {
            std::fs::copy(old_token_file, new_token_file)?;
        }
        print_line!("The copy equals the original. Set `store` to its URL, and start the gateway.");
        print_line!("Do not start the old store again: the two would drift apart.");
        Ok(())
    }
}
