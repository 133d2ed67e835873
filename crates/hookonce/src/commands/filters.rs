//! The filter flags for events and deliveries, shared by the read and write commands.

use hookonce_admin::api::{TimeArgument, actions};
use hookonce_core::delivery::DeliveryState;
use hookonce_core::rules::EventOutcome;

#[derive(clap::Args)]
#[group(id = "filter", multiple = true)]
pub struct DeliveryFilterArgs {
    /// Only deliveries to this destination
    #[arg(long)]
    destination: Option<String>,
    /// Only deliveries created by this route
    #[arg(long)]
    route: Option<String>,
    /// pending, dead, in_doubt, delivered or discarded
    #[arg(long)]
    pub state: Option<DeliveryState>,
    /// At or after this time, such as 2027-01-04, 2027-01-04T09:30, or 2h for two hours ago
    #[arg(long)]
    since: Option<TimeArgument>,
    /// Before this time
    #[arg(long)]
    until: Option<TimeArgument>,
}

#[derive(clap::Args)]
#[group(id = "filter", multiple = true)]
pub struct EventFilterArgs {
    /// Only events from this source
    #[arg(long)]
    source: Option<String>,
    /// Only events of this type
    #[arg(long)]
    r#type: Option<String>,
    /// accepted, stale, quarantined or unconfirmed
    #[arg(long)]
    pub state: Option<EventOutcome>,
    /// At or after this time, such as 2027-01-04, 2027-01-04T09:30, or 2h for two hours ago
    #[arg(long)]
    since: Option<TimeArgument>,
    /// Before this time
    #[arg(long)]
    until: Option<TimeArgument>,
}

impl From<DeliveryFilterArgs> for actions::BulkDeliveryFilter {
    fn from(
        DeliveryFilterArgs { destination, route, state, since, until }: DeliveryFilterArgs,
    ) -> Self {
        actions::BulkDeliveryFilter { destination, route, state, since, until }
    }
}

impl From<EventFilterArgs> for actions::BulkEventFilter {
    fn from(EventFilterArgs { source, r#type, state, since, until }: EventFilterArgs) -> Self {
        actions::BulkEventFilter { source, r#type, state, since, until }
    }
}
