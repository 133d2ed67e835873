//! `send`: posts a signed request as the provider would, and prints the gateway's result.

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, ensure};
use hookonce_admin::api::ApiPage;
use hookonce_admin::api::deliveries::DeliveryView;
use hookonce_admin::api::event_trace::EventTrace;
use hookonce_admin::api::events::EventView;
use hookonce_admin::api::search::{SearchQuery, SearchResponse};
use hookonce_core::delivery::DeliveryState;
use hookonce_core::event::Headers;
use hookonce_core::rules::EventOutcome;
use hookonce_core::settings::{DestinationConfig, Settings, SourceWithRoutes};
use hookonce_core::source::{SampleEvent, Source};
use jiff::Timestamp;
use reqwest::Url;
use reqwest::header::{HeaderName, HeaderValue};
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::{placeholders, sender_args};
use crate::client::{self, AdminClient};
use crate::commands::queries::print_routes;
use crate::commands::terminal;
use crate::output::{escape_control_characters, print_line};
use crate::settings_file;

/// The timeout for a first attempt, after which its delivery is reported as pending.
const FIRST_ATTEMPT_TIMEOUT: Duration = Duration::from_secs(2);
const EVENTS_SHOWN_MAX: usize = 10;

#[derive(clap::Args)]
pub struct SendArgs {
    /// The source to post to [default: the first that has a shared secret]
    source: Option<String>,
    /// Send this file as the whole body, byte for byte; `-` reads standard input
    #[arg(long, value_name = "FILE", visible_alias = "body")]
    file: Option<PathBuf>,
    /// Send this event in the provider's envelope, with $ID, $SECONDS and the like filled in
    #[arg(long, value_name = "FILE", conflicts_with = "file")]
    event: Option<PathBuf>,
    /// A header to add, or to replace the sample's; repeat it for each
    #[arg(long, short = 'H', value_name = "'K: V'", value_parser = sender_args::parse_header)]
    header: Vec<(HeaderName, HeaderValue)>,
    /// Send this many copies at once
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=256))]
    copies: u16,
    /// Post here instead of to the gateway's `listen` address
    #[arg(long, value_parser = sender_args::parse_http_url)]
    url: Option<Url>,
    /// Skip the confirmation prompt for an event that affects a real database or Meta
    #[arg(long, short)]
    yes: bool,
}

impl SendArgs {
    pub async fn run_command(self, file: &Path) -> anyhow::Result<ExitCode> {
        let settings = settings_file::load_settings(file)?;
        let source_with_routes = self.select_source(&settings)?;
        if let Some(name) = find_live_destination(source_with_routes).filter(|_| !self.yes) {
            ensure!(
                terminal::is_interactive(),
                "nothing was sent: the event would have its real effect at destination `{name}`; pass --yes to send it"
            );
            terminal::prompt_for_confirmation(&format!(
                "This will have its real effect at `{name}`. Send it?"
            ))?;
        }
        let source = &source_with_routes.source;
        let (http, url) = match self.url.clone() {
            Some(url) => (client::create_direct_client_builder().build()?, url),
            None => {
                let (http, base) = client::build_local_client(
                    settings.server.listen,
                    settings.server.tls.as_ref(),
                )?;
                (http, base.join(&format!("in/{}", source.name()))?)
            }
        };
        let now = Timestamp::now();
        let (headers, body) = self.build_request(source)?;
        let signed_url = source.settings().public_url.as_deref().unwrap_or(url.as_str());
        let signed = source
            .sign_request(body.into(), &headers, signed_url, now)
            .map_err(anyhow::Error::msg)?;

        let post = |_| {
            let request = http.post(signed.build_url(&url)).headers(signed.headers.clone());
            request.body(signed.body.clone()).send()
        };
        let responses = (0..self.copies).map(post).collect::<JoinSet<_>>().join_all().await;
        for response in responses {
            let response =
                response.map_err(|error| client::build_connection_error(url.authority(), error))?;
            let status = response.status();
            print_line!("POST {url}: {status}");
            if !status.is_success() {
                eprintln!(
                    "{}",
                    escape_control_characters(response.text().await.unwrap_or_default().trim())
                );
                if matches!(status.as_u16(), 401 | 404) {
                    eprintln!(
                        "If the settings have changed since the gateway started, restart it."
                    );
                }
                return Ok(ExitCode::FAILURE);
            }
        }
        let mut failure_count = 0;
        if self.url.is_none()
            && let Ok(received) = signed.submit_to_source(source, &url, now)
            && let Ok(client) = AdminClient::new(file)
        {
            let deadline = Instant::now() + FIRST_ATTEMPT_TIMEOUT;
            for (index, event) in received.events.iter().enumerate() {
                let is_shown = index < EVENTS_SHOWN_MAX;
                match wait_for_attempts(&client, &settings, source.name(), &event.id, deadline)
                    .await
                {
                    Ok(Some(trace)) => {
                        let is_failure = has_failed(&trace);
                        failure_count += usize::from(is_failure);
                        if is_shown || is_failure && failure_count <= EVENTS_SHOWN_MAX {
                            print_result(&trace, &settings);
                        }
                        if event.is_id_ambiguous {
                            failure_count +=
                                print_quarantined_copies(&client, &trace.event, now).await?;
                        }
                    }
                    Ok(None) if is_shown => {
                        print_line!(
                            "{} repeats an earlier event that had another id",
                            escape_control_characters(&event.id)
                        );
                    }
                    Ok(None) => {}
                    // The request succeeded, whether or not the admin listener can be reached from here.
                    Err(error) => {
                        eprintln!("what became of it is unknown: {error:#}");
                        break;
                    }
                }
            }
        }
        ensure!(
            failure_count == 0,
            "the request was stored, but {failure_count} of its events had a failed delivery or were quarantined"
        );
        Ok(ExitCode::SUCCESS)
    }

    fn select_source<'a>(&self, settings: &'a Settings) -> anyhow::Result<&'a SourceWithRoutes> {
        let source_with_routes = match &self.source {
            Some(name) => sender_args::find_source(settings, name)?,
            None => {
                let first =
                    settings.sources.values().min_by_key(|candidate| !candidate.source.can_sign());
                first.context("there is no source")?
            }
        };
        let remedy = match source_with_routes.source.key_list() {
            Some(_) => "`hookonce sandbox paygate` stands in for it",
            None => "send a test event from its dashboard",
        };
        ensure!(
            source_with_routes.source.can_sign(),
            "only the provider has the private key that signs requests for `{}`; {remedy}",
            source_with_routes.name()
        );
        Ok(source_with_routes)
    }

    fn build_request(&self, source: &Source) -> anyhow::Result<(Headers, Vec<u8>)> {
        let event = SampleEvent {
            id: fastrand::u64(..),
            object: fastrand::u64(..),
            time: Timestamp::now(),
        };
        let (sample_headers, body) =
            sender_args::load_sample(source, self.event.as_deref())?.build_request(&[event], false);
        // `--header` values go first, since the first of two headers with the same name takes precedence.
        let mut headers = Headers::default();
        for (name, value) in &self.header {
            headers.push(name.as_str(), &String::from_utf8_lossy(value.as_bytes()));
        }
        headers.0 += &sample_headers.0;
        Ok((
            headers,
            self.file.as_deref().map_or(Ok(body.into()), sender_args::read_file_or_stdin)?,
        ))
    }
}

/// Returns the first destination of `source` at which a synthetic event would have a real effect.
fn find_live_destination(source: &SourceWithRoutes) -> Option<&str> {
    let mut destinations = source.routes.iter().map(|route| &route.destination);
    let affected = destinations.find(|destination| match &destination.target {
        DestinationConfig::Sql(sql) => !placeholders::is_trial_database(sql.url.expose()),
        DestinationConfig::Meta(meta) => !meta.settings.dry_run,
        DestinationConfig::Http(_) | DestinationConfig::Pull => false,
    });
    affected.map(|destination| &*destination.name)
}

/// Returns the stored event `id`, once each pushed delivery has had an attempt or at `deadline`.
async fn wait_for_attempts(
    client: &AdminClient,
    settings: &Settings,
    source: &str,
    id: &str,
    deadline: Instant,
) -> anyhow::Result<Option<EventTrace>> {
    loop {
        let found: SearchResponse =
            client.get_json(&["search"], &SearchQuery { q: id.into() }).await?;
        let is_sent_event =
            |trace: &EventTrace| trace.event.source == source && trace.event.id == id;
        let Some(trace) = found.events.into_iter().find(is_sent_event) else { return Ok(None) };
        let mut unattempted = trace.deliveries.iter().filter(|delivery| is_unattempted(delivery));
        if unattempted.all(|delivery| is_pulled(delivery, settings)) || Instant::now() > deadline {
            return Ok(Some(trace));
        }
        tokio::time::sleep(Duration::from_millis(25)).await;
    }
}

/// Prints the copies of `original` that were stored under distinct ids since `sent_at`, and counts them.
async fn print_quarantined_copies(
    client: &AdminClient,
    original: &EventView,
    sent_at: Timestamp,
) -> anyhow::Result<usize> {
    let since = format!("{sent_at:.3}");
    let query = [("source", &*original.source), ("state", "quarantined"), ("since", &since)];
    let mut copies = client.get_json::<ApiPage<EventView>>(&["events"], &query).await?.items;
    copies.retain(|copy| copy.id == format!("{}#{}", original.id, copy.seq));
    for copy in copies.iter().rev() {
        print_line!(
            "event {}: quarantined ({})",
            copy.seq,
            escape_control_characters(copy.reason.as_deref().unwrap_or_default())
        );
    }
    Ok(copies.len())
}

fn is_unattempted(delivery: &DeliveryView) -> bool {
    delivery.state == DeliveryState::Pending && delivery.reason.is_none()
}

fn is_pulled(delivery: &DeliveryView, settings: &Settings) -> bool {
    let destination = settings.destinations.get(&delivery.destination);
    destination.is_some_and(|destination| matches!(destination.target, DestinationConfig::Pull))
}

fn has_failed(trace: &EventTrace) -> bool {
    trace.event.state == EventOutcome::Quarantined
        || trace.deliveries.iter().any(|delivery| match delivery.state {
            DeliveryState::Dead | DeliveryState::InDoubt => true,
            DeliveryState::Pending | DeliveryState::Blocked => delivery.attempts > 0,
            DeliveryState::Delivered | DeliveryState::Discarded => false,
        })
}

fn print_result(trace: &EventTrace, settings: &Settings) {
    let EventView { seq, state, reason, repeats, .. } = &trace.event;
    let reason = reason.as_ref().map(|reason| format!(" ({})", escape_control_characters(reason)));
    print_line!("event {seq}: {}{}, repeats: {repeats}", state.name(), reason.unwrap_or_default());
    print_routes(trace);
    let unattempted = trace.deliveries.iter().filter(|delivery| is_unattempted(delivery));
    for waiting in unattempted.filter(|delivery| is_pulled(delivery, settings)) {
        print_line!("Delivery {} waits until your application pulls it.", waiting.seq);
    }
    if trace.deliveries.is_empty() && trace.silent_routes.is_empty() {
        print_line!("    no route reads this source");
    }
}
