//! `events`, `deliveries` and `audit`.

use anyhow::anyhow;
use hookonce_admin::api::audit::AuditView;
use hookonce_admin::api::deliveries::{DeliveryDetail, DeliveryView};
use hookonce_admin::api::events::{EventDetail, EventView};
use hookonce_admin::api::search::{SearchQuery, SearchResponse};
use hookonce_admin::api::{ApiPage, EmptyBody, actions, format_timestamp};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::event_trace::print_routes;
use crate::client::AdminClient;
use crate::commands::filters::{DeliveryFilterArgs, EventFilterArgs};
use crate::output::{OutputFormat, escape_control_characters, print_line};

const EVENT_COLUMNS: &[&str] =
    &["seq", "received_at", "source", "id", "type", "object", "version", "state", "repeats"];
pub const DELIVERY_COLUMNS: &[&str] = &[
    "seq",
    "created_at",
    "route",
    "destination",
    "state",
    "key",
    "delta",
    "attempts",
    "unknown_outcomes",
    "reason",
];

#[derive(clap::Args)]
pub struct EventsArgs {
    /// Show one event, by sequence number or id
    #[arg(conflicts_with = "filter")]
    event: Option<String>,
    #[command(flatten)]
    filter: EventFilterArgs,
    #[command(flatten)]
    list: ListArgs,
}

#[derive(clap::Args)]
pub struct DeliveriesArgs {
    /// Show one delivery, by sequence number or id
    #[arg(conflicts_with = "filter")]
    delivery: Option<String>,
    #[command(flatten)]
    filter: DeliveryFilterArgs,
    #[command(flatten)]
    list: ListArgs,
}

#[derive(clap::Args)]
pub struct AuditArgs {
    #[command(flatten)]
    list: ListArgs,
}

#[derive(clap::Args, Clone, Copy)]
pub struct ListArgs {
    /// List at most this many, newest first
    #[arg(long, default_value_t = 50)]
    limit: usize,
    #[command(flatten)]
    pub format: OutputFormat,
}

#[derive(Serialize)]
struct PagedQuery<F> {
    #[serde(flatten)]
    filter: F,
    cursor: Option<i64>,
    limit: usize,
}

impl EventsArgs {
    pub async fn run_command(self, client: &AdminClient) -> anyhow::Result<()> {
        let format = self.list.format;
        let Some(name) = self.event else {
            let filter = actions::BulkEventFilter::from(self.filter);
            let events: Vec<EventView> =
                self.list.fetch_items(client, "events", filter, |_| true).await?;
            return format.print_table(&events, EVENT_COLUMNS);
        };
        let detail = find_event(client, &name).await?;
        format.print_fields(&detail, &[EVENT_COLUMNS, &["kind", "reason", "body"]].concat())?;
        if !format.json {
            print_routes(&detail.story);
        }
        Ok(())
    }
}

/// Some senders' ids are numeric, so a `name` that matches no sequence number is also searched as an id.
async fn find_event(client: &AdminClient, name: &str) -> anyhow::Result<EventDetail> {
    let fetch_event =
        async |seq: i64| client.get_json(&["events", &seq.to_string()], &EmptyBody {}).await;
    let not_found_error = match name.parse() {
        Ok(seq) => match fetch_event(seq).await {
            Ok(detail) => return Ok(detail),
            Err(error) => error,
        },
        Err(_) => anyhow!("there is no event `{name}`"),
    };
    let found: SearchResponse =
        client.get_json(&["search"], &SearchQuery { q: name.into() }).await?;
    fetch_event(found.events.last().ok_or(not_found_error)?.event.seq).await
}

impl DeliveriesArgs {
    pub async fn run_command(self, client: &AdminClient) -> anyhow::Result<()> {
        let format = self.list.format;
        let Some(name) = self.delivery else {
            let filter = actions::BulkDeliveryFilter::from(self.filter);
            let deliveries: Vec<DeliveryView> =
                self.list.fetch_items(client, "deliveries", filter, |_| true).await?;
            return format.print_table(&deliveries, DELIVERY_COLUMNS);
        };
        let detail: DeliveryDetail = client.get_json(&["deliveries", &name], &EmptyBody {}).await?;
        let detail_columns = ["id", "event", "total", "replay_of", "next_attempt_at", "body"];
        format.print_fields(&detail, &[DELIVERY_COLUMNS, &detail_columns].concat())?;
        for attempt in detail.history.iter().filter(|_| !format.json) {
            let attempt_time = format_timestamp(attempt.at_ms);
            let summary = escape_control_characters(&attempt.format_summary());
            let outcome = if attempt.unknown { ", outcome unknown" } else { "" };
            print_line!(
                "  attempt at {attempt_time} took {} ms{outcome}  {summary}",
                attempt.took_ms
            );
        }
        Ok(())
    }
}

impl AuditArgs {
    pub async fn run_command(self, client: &AdminClient) -> anyhow::Result<()> {
        let entries: Vec<AuditView> =
            self.list.fetch_items(client, "audit", EmptyBody {}, |_| true).await?;
        self.list.format.print_table(&entries, &["at", "actor", "action", "detail"])
    }
}

impl ListArgs {
    /// Follows the cursor until `limit` items satisfy `predicate` or there are no more pages.
    pub async fn fetch_items<T: DeserializeOwned>(
        self,
        client: &AdminClient,
        path: &str,
        filter: impl Serialize,
        mut predicate: impl FnMut(&T) -> bool,
    ) -> anyhow::Result<Vec<T>> {
        let mut items = Vec::new();
        let mut query = PagedQuery { filter, cursor: None, limit: self.limit };
        while items.len() < self.limit {
            let page: ApiPage<T> = client.get_json(&[path], &query).await?;
            items.extend(page.items.into_iter().filter(&mut predicate));
            let Some(next) = page.next else { break };
            // Matching items are sparse, so double the page size.
            (query.cursor, query.limit) = (Some(next), query.limit.saturating_mul(2));
        }
        items.truncate(self.limit);
        Ok(items)
    }
}
