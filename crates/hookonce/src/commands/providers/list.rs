//! `providers`.

use hookonce_core::source::{Preset, ProviderInfo};
use serde::Serialize;

use crate::output::{OutputFormat, print_json, print_line};

#[derive(clap::Args)]
pub struct ProvidersArgs {
    /// The preset to print, in the syntax of a `[sources.NAME]` table
    name: Option<String>,
    #[command(flatten)]
    format: OutputFormat,
}

#[derive(Serialize)]
struct ProviderRow {
    name: &'static str,
    #[serde(flatten)]
    about: ProviderInfo,
}

impl ProvidersArgs {
    pub fn run_command(self) -> anyhow::Result<()> {
        let to_row = |preset: Preset| ProviderRow { name: preset.name, about: preset.about };
        let Some(name) = self.name else {
            let rows: Vec<_> = Preset::list_all().map(to_row).collect();
            return self.format.print_table(&rows, &["name", "covers", "retries", "tested"]);
        };
        let preset = Preset::from_name(&name).map_err(anyhow::Error::msg)?;
        if self.format.json {
            return print_json(&to_row(preset));
        }
        print_line!("{}", preset.text.trim_end());
        Ok(())
    }
}
