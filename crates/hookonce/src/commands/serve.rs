//! `serve` and `reload`.

use std::path::Path;

use hookonce_admin::api::EmptyBody;
use hookonce_admin::api::reload::ReloadResponse;
use tokio::signal::unix::{SignalKind, signal};

use crate::allocator;
use crate::client::AdminClient;
use crate::gateway::Gateway;
use crate::output::{escape_control_characters, print_line};

pub async fn run_gateway(file: &Path) -> anyhow::Result<()> {
    // Install the handlers before startup, so that an early signal does not kill the process.
    let mut stop = Box::pin(listen_for_shutdown()?);
    let mut hangup = signal(SignalKind::hangup())?;
    let gateway = Gateway::start_serving(file).await?;
    tokio::spawn(allocator::run_memory_release_loop());
    tracing::info!(listen = %gateway.public_address, admin_listen = %gateway.admin_address, "hookonce is running");
    loop {
        tokio::select! {
            () = &mut stop => break,
            _ = hangup.recv() => drop(gateway.reloader.clone().reload_settings().await),
        }
    }
    tracing::info!("stopping");
    gateway.shut_down().await;
    Ok(())
}

pub async fn reload_settings(file: &Path) -> anyhow::Result<()> {
    let ReloadResponse { changes } =
        AdminClient::new(file)?.post_long_operation(&["reload"], &EmptyBody {}).await?;
    print_line!(
        "the settings were reloaded{}",
        if changes.is_empty() { ", and nothing has changed" } else { ":" }
    );
    changes.iter().for_each(|change| print_line!("  {}", escape_control_characters(change)));
    Ok(())
}

/// Returns a future that completes on SIGTERM or SIGINT.
pub fn listen_for_shutdown() -> std::io::Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}
