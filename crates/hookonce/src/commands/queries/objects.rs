//! `objects`: the history of an id.

use std::collections::HashSet;
use std::process::ExitCode;

use hookonce_admin::api::actions;
use hookonce_admin::api::events::EventView;
use hookonce_admin::api::search::{SearchQuery, SearchResponse};
use hookonce_core::rules::EventOutcome;

use super::event_trace::print_event_trace;
use super::lists::{DELIVERY_COLUMNS, ListArgs};
use crate::client::AdminClient;
use crate::commands::filters::EventFilterArgs;
use crate::output::{escape_control_characters, print_json, print_line};

#[derive(clap::Args)]
pub struct ObjectsArgs {
    /// An object's id, an event's id, a `once` key or a delivery's id. Exits with 1 if nothing matches
    #[arg(conflicts_with = "filter")]
    id: Option<String>,
    #[command(flatten)]
    filter: EventFilterArgs,
    #[command(flatten)]
    list: ListArgs,
}

impl ObjectsArgs {
    pub async fn run_command(self, client: &AdminClient) -> anyhow::Result<ExitCode> {
        let format = self.list.format;
        let Some(id) = self.id else {
            let mut seen = HashSet::new();
            let requested_state = self.filter.state;
            let is_new = |event: &EventView| {
                // A stale event arrived last, but does not reflect its object's current state.
                (event.state != EventOutcome::Stale || requested_state.is_some())
                    && event.object.is_some()
                    && seen.insert((event.source.clone(), event.kind.clone(), event.object.clone()))
            };
            let filter = actions::BulkEventFilter::from(self.filter);
            let latest = self.list.fetch_items(client, "events", filter, is_new).await?;
            let columns = ["source", "kind", "object", "received_at", "type", "version", "state"];
            return format.print_table(&latest, &columns).map(|()| ExitCode::SUCCESS);
        };
        let found: SearchResponse = client.get_json(&["search"], &SearchQuery { q: id }).await?;
        let exit_code = if found.is_empty() { ExitCode::FAILURE } else { ExitCode::SUCCESS };
        if format.json {
            return print_json(&found).map(|()| exit_code);
        }
        for object in &found.objects {
            let kind = object.kind.as_deref().unwrap_or("object");
            let version = object.version.as_ref();
            let version =
                version.map(|version| format!(", at version {version}")).unwrap_or_default();
            print_line!(
                "{}",
                escape_control_characters(&format!(
                    "{kind} {} of {}{version}",
                    object.id, object.source
                ))
            );
            for balance in &object.balances {
                print_line!(
                    "{}",
                    escape_control_characters(&format!(
                        "balance {}: {}",
                        balance.scope, balance.total
                    ))
                );
            }
            object.events.iter().for_each(print_event_trace);
        }
        found.events.iter().for_each(print_event_trace);
        if found.events.is_empty() && !found.deliveries.is_empty() {
            format.print_table(&found.deliveries, DELIVERY_COLUMNS)?;
        }
        for scope in &found.remembered_in {
            print_line!(
                "{}",
                escape_control_characters(&format!(
                    "{scope} remembers this key as done, from an import or a pruned event"
                ))
            );
        }
        if found.is_empty() {
            eprintln!(
                "nothing stored has this id; if it was sent, see the rejected requests in the console"
            );
        }
        Ok(exit_code)
    }
}
