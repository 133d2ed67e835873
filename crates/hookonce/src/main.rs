//! The `hookonce` command.

mod allocator;
mod client;
mod commands;
mod gateway;
mod output;
mod settings_file;

use std::io::IsTerminal;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use commands::Command;
use tracing::Level;

/// A gateway between webhook senders and your application that applies each real event's effect once.
#[derive(Parser)]
#[command(name = "hookonce", version)]
struct Cli {
    /// The settings file
    #[arg(long, short, global = true, env = "HOOKONCE_CONFIG", default_value = "hookonce.toml")]
    config: PathBuf,
    /// The minimum log level: error, warn or info
    #[arg(
        long,
        global = true,
        env = "HOOKONCE_LOG",
        default_value = "info",
        hide_short_help = true
    )]
    log: Level,
    #[command(subcommand)]
    command: Command,
}

#[tokio::main]
async fn main() -> ExitCode {
    // Abort on panic, so that a gateway without its writer or a dispatcher does not appear healthy.
    let default_hook = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        default_hook(panic);
        std::process::abort();
    }));
    let cli = Cli::parse();
    // The demo forges a request on purpose. Below `info`, libraries log requests, with their secrets.
    let level_max =
        if matches!(cli.command, Command::Demo { .. }) { Level::ERROR } else { Level::INFO };
    let subscriber = tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_target(false)
        .with_max_level(cli.log.min(level_max));
    if std::io::stderr().is_terminal() {
        subscriber.init()
    } else {
        subscriber.json().flatten_event(true).init()
    }
    cli.command.run_command(&cli.config).await.unwrap_or_else(|error| {
        let is_broken_pipe = error
            .downcast_ref::<std::io::Error>()
            .is_some_and(|error| error.kind() == std::io::ErrorKind::BrokenPipe);
        if is_broken_pipe {
            return ExitCode::SUCCESS;
        }
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}
