//! `retry`, `replay` and `discard`.

use std::path::Path;
use std::process::ExitCode;

use hookonce_admin::api::actions;
use hookonce_admin::api::deliveries::DeliveryView;
use hookonce_core::delivery::DeliveryState;
use serde::Serialize;

use super::bulk::BulkActionArgs;
use crate::client::AdminClient;
use crate::commands::filters::DeliveryFilterArgs;
use crate::output::{escape_control_characters, print_json, print_line};

#[derive(clap::Args)]
struct DeliverySelectionArgs {
    /// Delivery sequence numbers or ids. If omitted, the filter selects among dead deliveries, or among
    /// delivered ones for a replay
    #[arg(required_unless_present = "filter", conflicts_with_all = ["filter", "preview"])]
    deliveries: Vec<String>,
    #[command(flatten)]
    filter: DeliveryFilterArgs,
    #[command(flatten)]
    manner: BulkActionArgs,
}

#[derive(clap::Args)]
pub struct RetryArgs {
    #[command(flatten)]
    chosen: DeliverySelectionArgs,
    /// First re-render each body with the current `body` setting, keeping its id, delta and total
    #[arg(long)]
    render: bool,
}

#[derive(clap::Args)]
pub struct ReplayArgs {
    #[command(flatten)]
    chosen: DeliverySelectionArgs,
    /// Assign each a new id, so that a receiver that has already processed it processes it again
    #[arg(long)]
    new_effect: bool,
    /// Also send those whose object has a newer version
    #[arg(long)]
    old_versions: bool,
}

#[derive(clap::Args)]
pub struct DiscardArgs {
    #[command(flatten)]
    chosen: DeliverySelectionArgs,
    /// The delivery was applied manually: it counts as delivered, and a balance delta stays in the total
    #[arg(long, conflicts_with = "not_applied")]
    applied: bool,
    /// The balance delta was not applied: subtract it from the total. A later event or a reroute still issues
    /// the difference
    #[arg(long)]
    not_applied: bool,
}

impl RetryArgs {
    pub async fn run_command(self, config: &Path) -> anyhow::Result<ExitCode> {
        self.chosen
            .run_command(
                config,
                "retry",
                DeliveryState::Dead,
                actions::RetryOptions { render: self.render },
            )
            .await
    }
}

impl ReplayArgs {
    pub async fn run_command(self, config: &Path) -> anyhow::Result<ExitCode> {
        let ReplayArgs { chosen: selection, new_effect, old_versions } = self;
        selection
            .run_command(
                config,
                "replay",
                DeliveryState::Delivered,
                actions::ReplayRequestOptions { new_effect, old_versions },
            )
            .await
    }
}

impl DiscardArgs {
    pub async fn run_command(self, config: &Path) -> anyhow::Result<ExitCode> {
        let applied = (self.applied || self.not_applied).then_some(self.applied);
        self.chosen
            .run_command(
                config,
                "discard",
                DeliveryState::Dead,
                actions::DiscardOptions { applied },
            )
            .await
    }
}

impl DeliverySelectionArgs {
    async fn run_command(
        mut self,
        config: &Path,
        verb: &str,
        default_state: DeliveryState,
        options: impl Serialize + Default,
    ) -> anyhow::Result<ExitCode> {
        let client = AdminClient::new(config)?;
        if self.deliveries.is_empty() {
            let item_label =
                format!("{} deliveries", self.filter.state.get_or_insert(default_state).name());
            let filter = actions::BulkDeliveryFilter::from(self.filter);
            return self
                .manner
                .run_bulk_action(&client, &["deliveries", verb], &item_label, filter, options)
                .await;
        }
        for name in &self.deliveries {
            let delivery: DeliveryView =
                client.post_json(&["deliveries", name, verb], &options).await?;
            match self.manner.format.json {
                true => print_json(&delivery)?,
                false => {
                    // Only a discard's reason is a result of this action.
                    let reason =
                        delivery.reason.filter(|_| delivery.state == DeliveryState::Discarded);
                    let reason = reason
                        .map(|it| format!(": {}", escape_control_characters(&it)))
                        .unwrap_or_default();
                    print_line!("delivery {} is {}{reason}", delivery.seq, delivery.state.name());
                }
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}
