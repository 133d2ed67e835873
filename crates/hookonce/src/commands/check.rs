//! `check`: validates the settings file, by itself and against the store's history.

use std::path::Path;
use std::sync::Arc;

use hookonce_core::settings::{Settings, list_division_warnings};
use hookonce_store::StoreError;

use crate::gateway::load_certificates;
use crate::output::{escape_control_characters, print_line};
use crate::settings_file;

pub async fn check_settings(file: &Path) -> anyhow::Result<()> {
    let settings = Arc::new(settings_file::load_settings(file)?);
    load_certificates(&settings.server)?;
    let warnings = list_warnings(&settings).await?;
    print_line!("{} is valid", file.display());
    for source in settings.sources.values() {
        let routes: Vec<_> = source
            .routes
            .iter()
            .map(|route| format!("{} → {}", route.name, route.destination.name))
            .collect();
        let summary = if routes.is_empty() {
            "stored only, as no route reads it"
        } else {
            &routes.join(", ")
        };
        print_line!("  /in/{}: {summary}", source.name());
    }
    warnings
        .iter()
        .for_each(|warning| eprintln!("warning: {}", escape_control_characters(warning)));
    Ok(())
}

/// Fails with the error that startup would return if `settings` conflict with the store's history.
pub async fn list_warnings(settings: &Arc<Settings>) -> anyhow::Result<Vec<String>> {
    let mut warnings = list_division_warnings(settings);
    let settings = settings.clone();
    match tokio::task::spawn_blocking(move || hookonce_store::preview_settings(&settings)).await? {
        Ok(notes) => {
            let notes = notes.into_iter().flatten();
            warnings.extend(notes.map(|note| format!("once these settings are in force, {note}")));
        }
        // The file may be checked on a machine that cannot reach the store.
        Err(error @ StoreError::Unavailable(_)) => {
            warnings.push(format!(
                "the settings were not checked against the store's history: {error}"
            ));
        }
        Err(error) => return Err(error.into()),
    }
    Ok(warnings)
}
