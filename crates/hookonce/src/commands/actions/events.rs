//! `reroute` and `erase`.

use std::path::Path;
use std::process::ExitCode;

use hookonce_admin::api::erase::ErasureFilter;
use hookonce_admin::api::events::EventDetail;
use hookonce_admin::api::{EmptyBody, actions};

use super::bulk::BulkActionArgs;
use crate::client::AdminClient;
use crate::commands::filters::EventFilterArgs;
use crate::commands::queries::print_event_trace;
use crate::output::print_json;

#[derive(clap::Args)]
pub struct RerouteArgs {
    /// Event sequence numbers. If omitted, the filter selects the events
    #[arg(required_unless_present_any = ["filter", "route"], conflicts_with_all = ["filter", "preview"])]
    events: Vec<i64>,
    /// Run only this route
    #[arg(long)]
    route: Option<String>,
    #[command(flatten)]
    filter: EventFilterArgs,
    #[command(flatten)]
    manner: BulkActionArgs,
}

#[derive(clap::Args)]
pub struct EraseArgs {
    /// A contact key: erases the contact and the events that use or contain the key
    #[arg(long, required_unless_present_any = ["object", "event"], conflicts_with_all = ["object", "source"])]
    contact: Option<String>,
    /// An object's id: erases its events
    #[arg(long)]
    object: Option<String>,
    /// The object's source
    #[arg(long)]
    source: Option<String>,
    /// An event sequence number: erases only that event, for example a replayed one
    #[arg(long, value_name = "N", conflicts_with_all = ["contact", "object", "source"])]
    event: Option<i64>,
    #[command(flatten)]
    manner: BulkActionArgs,
}

impl RerouteArgs {
    pub async fn run_command(self, config: &Path) -> anyhow::Result<ExitCode> {
        let client = AdminClient::new(config)?;
        let options =
            actions::RerouteOptions { route: self.route, issue_discarded: self.manner.yes };
        if self.events.is_empty() {
            let filter = actions::BulkEventFilter::from(self.filter);
            return self
                .manner
                .run_bulk_action(&client, &["events", "reroute"], "events", filter, options)
                .await;
        }
        for seq in self.events {
            let event: EventDetail =
                client.post_json(&["events", &seq.to_string(), "reroute"], &options).await?;
            match self.manner.format.json {
                true => print_json(&event)?,
                false => print_event_trace(&event.story),
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

impl EraseArgs {
    pub async fn run_command(self, config: &Path) -> anyhow::Result<ExitCode> {
        let EraseArgs { contact, object, source, event, manner: bulk_args } = self;
        let filter = ErasureFilter { contact, object, source, event };
        bulk_args
            .run_bulk_action(&AdminClient::new(config)?, &["erase"], "events", filter, EmptyBody {})
            .await
    }
}
