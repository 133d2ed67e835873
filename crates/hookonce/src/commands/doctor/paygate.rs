//! Verifies each payment source's request signing against its gateway, with read-only calls.

use hookonce_core::settings::Settings;
use hookonce_engine::paygate::PaygateApi;

use super::DoctorReport;

pub(super) async fn check_payment_sources(
    settings: &Settings,
    findings: &mut DoctorReport,
) -> anyhow::Result<()> {
    let client = hookonce_engine::build_http_client()?;
    for source in settings.sources.values() {
        let Some(api) = PaygateApi::new(client.clone(), source) else { continue };
        for (check, result) in api.run_signing_checks().await {
            let subject = format!("source `{}`, {check}", source.name());
            findings.report_result(&subject, result.map(|()| "agrees".into()));
        }
    }
    Ok(())
}
