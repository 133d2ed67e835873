//! Read-only operator commands.

mod event_trace;
mod lists;
mod objects;
mod status;
mod tail;

use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

pub use event_trace::{print_event_trace, print_routes};
use hookonce_admin::api::{ApiPage, EmptyBody};
pub use lists::ListArgs;
use serde::de::IgnoredAny;

use crate::client::AdminClient;
use crate::output::print_line;

const LOGIN_LINK_TTL: Duration = Duration::from_secs(600);

#[derive(clap::Subcommand)]
pub enum QueryCommand {
    /// Show each destination's counts, what needs attention, and the rollout gate
    Status(status::StatusArgs),
    /// List events, or show one
    Events(lists::EventsArgs),
    /// List deliveries, or show one
    Deliveries(lists::DeliveriesArgs),
    /// List the most recently changed objects, or show the history of an id
    #[command(visible_alias = "search")]
    Objects(objects::ObjectsArgs),
    /// Print events as they are stored
    Tail(tail::TailArgs),
    /// List the audit log of operator actions
    Audit(lists::AuditArgs),
    /// Print a console login link that is valid for ten minutes
    Console,
}

impl QueryCommand {
    pub async fn run_command(self, config: &Path) -> anyhow::Result<ExitCode> {
        let client = AdminClient::new(config)?;
        match self {
            QueryCommand::Status(status) => return status.run_command(&client).await,
            QueryCommand::Objects(objects) => return objects.run_command(&client).await,
            QueryCommand::Events(events) => events.run_command(&client).await?,
            QueryCommand::Deliveries(deliveries) => deliveries.run_command(&client).await?,
            QueryCommand::Tail(tail) => tail.run_command(&client).await?,
            QueryCommand::Audit(audit) => audit.run_command(&client).await?,
            QueryCommand::Console => {
                let _: ApiPage<IgnoredAny> = client.get_json(&["sources"], &EmptyBody {}).await?;
                print_line!("{}", client.build_login_link(LOGIN_LINK_TTL));
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}
