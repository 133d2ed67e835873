//! `doctor`: checks the settings against the real databases and services, without side effects.

mod destinations;
mod paygate;

use std::fmt::Display;
use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;

use hookonce_core::settings::{Settings, StoreLocation};

use crate::gateway::load_certificates;
use crate::output::{escape_control_characters, print_line};
use crate::settings_file;

/// Prints each check result immediately, and counts the failures.
#[derive(Default)]
struct DoctorReport {
    failure_count: usize,
}

pub async fn run_checks(file: &Path) -> anyhow::Result<ExitCode> {
    let settings = Arc::new(settings_file::load_settings(file)?);
    let mut findings = DoctorReport::default();
    let valid = load_certificates(&settings.server).map(|_| format!("{} is valid", file.display()));
    findings.report_result("settings", valid);
    findings.report_result("store", check_store(&settings).await);
    match super::check::list_warnings(&settings).await {
        Ok(warnings) => {
            warnings.iter().for_each(|warning| findings.report_warning("settings", warning))
        }
        Err(error) => findings.report_result("settings", Err(error)),
    }
    paygate::check_payment_sources(&settings, &mut findings).await?;
    for destination in settings.destinations.values() {
        destinations::check_destination(&settings, destination, &mut findings).await;
    }
    match findings.failure_count {
        0 => print_line!("\nNothing is wrong."),
        failure_count => print_line!("\n{failure_count} to put right."),
    }
    Ok(if findings.failure_count == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

impl DoctorReport {
    fn report_warning(&mut self, subject: &str, text: impl Display) {
        print_finding("note", subject, text);
    }

    fn report_result(&mut self, subject: &str, result: anyhow::Result<String>) {
        match result {
            Ok(text) => print_finding("ok", subject, text),
            Err(error) => {
                self.failure_count += 1;
                print_finding("FAULT", subject, format!("{error:#}"));
            }
        }
    }
}

fn print_finding(label: &str, subject: &str, text: impl Display) {
    print_line!("{label:5}  {}", escape_control_characters(&format!("{subject}: {text}")));
}

/// The store is not opened, since that would migrate it or collide with the running gateway.
async fn check_store(settings: &Settings) -> anyhow::Result<String> {
    match &settings.store {
        StoreLocation::Directory(directory) => {
            let existing =
                directory.ancestors().find(|path| path.exists()).unwrap_or(Path::new("."));
            tempfile::tempfile_in(existing).map_err(|error| {
                anyhow::anyhow!("cannot write in {}: {}", existing.display(), error.kind())
            })?;
            Ok(format!("{} can be written", directory.display()))
        }
        StoreLocation::Postgres(url) => {
            let client = hookonce_sql::postgres::open_connection(url.expose()).await?;
            let query = "SELECT current_setting('fsync') = 'on', pg_is_in_recovery()";
            let rows = client.query_typed(query, &[]).await?;
            anyhow::ensure!(!rows[0].get::<_, bool>(1), "it is a standby; name the primary");
            anyhow::ensure!(
                rows[0].get::<_, bool>(0),
                "the server has `fsync = off`, so a power cut would lose acknowledged events"
            );
            Ok("PostgreSQL answers, and syncs its commits".into())
        }
    }
}
