//! The destination checks of `doctor`.

mod meta;

use std::time::Duration;

use anyhow::Context;
use hookonce_core::settings::{Destination, DestinationConfig, Settings, SqlSettings};
use hookonce_sql::ReceiptsTable;
use tokio::net::TcpStream;

use super::DoctorReport;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

pub async fn check_destination(
    settings: &Settings,
    destination: &Destination,
    findings: &mut DoctorReport,
) {
    let subject = format!("destination {}", destination.name);
    if !settings.iter_routes().any(|route| route.destination.name == destination.name) {
        findings.report_warning(&subject, "no route leads to it");
    }
    match &destination.target {
        DestinationConfig::Http(http) => {
            findings.report_result(&subject, check_tcp_connection(http.url.expose()).await)
        }
        DestinationConfig::Sql(sql) => {
            let connected = check_database(settings, destination, sql, findings).await;
            findings.report_result(&subject, connected);
        }
        DestinationConfig::Meta(meta) if meta.settings.dry_run => {
            findings.report_warning(&subject, "`dry_run` is on, so nothing reaches Meta");
        }
        DestinationConfig::Meta(destination) => match meta::check_access(destination).await {
            Ok(meta::MetaAccessStatus::Unconfirmed(reason)) => {
                findings.report_warning(&subject, reason)
            }
            result => {
                let text = "Meta accepts the access token for this dataset";
                findings.report_result(&subject, result.map(|_| text.into()));
            }
        },
        // A consumer connects to the gateway, so there is nothing to call.
        DestinationConfig::Pull => {}
    }
}

/// Sends no request, since the application might process it.
async fn check_tcp_connection(url: &str) -> anyhow::Result<String> {
    let url = reqwest::Url::parse(url)?;
    let host = url.host_str().unwrap_or_default();
    let port = url.port_or_known_default();
    let address = format!("{host}:{}", port.unwrap_or_default());
    let connected = tokio::time::timeout(CONNECT_TIMEOUT, TcpStream::connect(&address)).await;
    let connected = connected.unwrap_or_else(|elapsed| Err(elapsed.into()));
    connected.with_context(|| format!("cannot connect to {address}"))?;
    Ok(format!("{address} takes connections"))
}

async fn check_database(
    settings: &Settings,
    destination: &Destination,
    sql: &SqlSettings,
    findings: &mut DoctorReport,
) -> anyhow::Result<String> {
    let routes = settings.iter_routes().filter(|route| route.destination.name == destination.name);
    let (subjects, queries): (Vec<_>, Vec<_>) = routes
        .flat_map(|route| {
            let subject = |number| format!("route {}, statement {number}", route.name);
            (1..).map(subject).zip(route.queries.iter())
        })
        .unzip();
    let report = hookonce_sql::UserDatabase::from_destination(destination, sql)?
        .check_setup(&queries)
        .await
        .map_err(anyhow::Error::msg)?;
    for (subject, result) in subjects.iter().zip(report.statements) {
        let result = result.map(|()| "the database accepts it".into());
        findings.report_result(subject, result.map_err(anyhow::Error::msg));
    }
    let subject = format!("destination {}", destination.name);
    for warning in report.warnings {
        findings.report_warning(&subject, warning);
    }
    if let Some(exposure) = report.exposure {
        findings.report_result(&subject, Err(anyhow::Error::msg(exposure)));
    }
    Ok(match report.receipts_table.map_err(anyhow::Error::msg)? {
        ReceiptsTable::Present => "the database answers, and has the receipts table".into(),
        ReceiptsTable::Creatable => {
            "the database answers; the receipts table is missing, and the gateway can create it"
                .into()
        }
    })
}
