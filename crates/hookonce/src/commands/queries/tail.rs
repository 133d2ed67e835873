//! `tail`.

use std::io::Write;
use std::time::Duration;

use hookonce_admin::api::events::{EventQuery, EventView};
use hookonce_admin::api::{ApiPage, actions};

use super::event_trace::format_event_line;
use crate::client::AdminClient;
use crate::commands::filters::EventFilterArgs;

const POLL_INTERVAL: Duration = Duration::from_millis(300);

#[derive(clap::Args)]
pub struct TailArgs {
    #[command(flatten)]
    filter: EventFilterArgs,
    /// Print each event as one line of JSON
    #[arg(long)]
    json: bool,
}

impl TailArgs {
    /// Starts at `--since`, or else with the matches among the last ten events.
    pub async fn run_command(self, client: &AdminClient) -> anyhow::Result<()> {
        let last = EventQuery { limit: Some(10), ..EventQuery::default() };
        let last: ApiPage<EventView> = client.get_json(&["events"], &last).await?;
        let actions::BulkEventFilter { source, r#type, state, since, until } = self.filter.into();
        let after =
            Some(last.items.last().filter(|_| since.is_none()).map_or(0, |event| event.seq - 1));
        let limit = Some(1000);
        let json = self.json;
        let mut query =
            EventQuery { source, r#type, state, since, until, after, limit, cursor: None };
        loop {
            let page: ApiPage<EventView> = client.get_json(&["events"], &query).await?;
            for event in &page.items {
                let line =
                    if json { serde_json::to_string(event)? } else { format_event_line(event) };
                // A broken pipe must end the loop, and `print_line!` ignores that error.
                writeln!(std::io::stdout(), "{line}")?;
            }
            query.after = page.next.or(page.items.last().map(|event| event.seq)).or(query.after);
            if page.next.is_none() {
                tokio::time::sleep(POLL_INTERVAL).await;
            }
        }
    }
}
