//! Builds and sends the drill's requests.

use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use axum::body::Bytes;
use axum::http::header::CONTENT_LENGTH;
use axum::http::{HeaderName, StatusCode};
use hookonce_core::event::Headers;
use hookonce_core::settings::{Secret, Secrets};
use hookonce_core::source::{SampleEvent, SampleTemplate, SignedWebhook, Source};
use http_body_util::{BodyExt, Full};
use jiff::Timestamp;
use reqwest::{Body, Client, RequestBuilder, redirect};
use tokio::sync::Notify;

use super::Drill;

/// Long enough to transmit a request, and shorter than the latency of most handlers.
const DISCONNECT_DELAY: Duration = Duration::from_millis(2);

pub struct DrillEndpoint<'a> {
    drill: &'a Drill<'a>,
    forged_source: Source,
    pub client: Client,
}

/// The response status, or the reason why no response arrived.
pub type EndpointResponse = Result<StatusCode, String>;

impl<'a> DrillEndpoint<'a> {
    pub fn new(drill: &'a Drill<'a>) -> anyhow::Result<DrillEndpoint<'a>> {
        // Senders open a connection for each request, and follow no redirect.
        let client = Client::builder().pool_max_idle_per_host(0).redirect(redirect::Policy::none());
        let client = if super::is_local(&drill.url) { client.no_proxy() } else { client };
        Ok(DrillEndpoint {
            drill,
            forged_source: build_forged_source(drill.source)?,
            client: client.build()?,
        })
    }

    pub fn build_valid_request(
        &self,
        events: &[SampleEvent],
        retried: bool,
    ) -> anyhow::Result<SignedWebhook> {
        let (headers, mut body) = self.drill.sample.build_request(events, retried);
        let changes_on_retry = |sample: &SampleTemplate| {
            sample.build_request(events, true).1 != sample.build_request(events, false).1
        };
        // A custom event may lack the field that this provider changes on a retry. Change the body anyway,
        // or a handler that deduplicates by body hash would pass.
        if retried
            && changes_on_retry(self.drill.source.get_sample_template())
            && !changes_on_retry(&self.drill.sample)
        {
            body = append_space(&body);
        }
        self.sign_request(self.drill.source, (headers, body))
    }

    /// Builds a validly signed request with a space appended to its body.
    pub fn build_padded_request(&self, event: SampleEvent) -> anyhow::Result<SignedWebhook> {
        let (headers, body) = self.drill.sample.build_request(&[event], false);
        self.sign_request(self.drill.source, (headers, append_space(&body)))
    }

    pub fn build_forged_request(&self, event: SampleEvent) -> anyhow::Result<SignedWebhook> {
        self.sign_request(&self.forged_source, self.drill.sample.build_request(&[event], false))
    }

    pub fn build_unsigned_request(&self, event: SampleEvent) -> anyhow::Result<SignedWebhook> {
        let SignedWebhook { mut headers, query, .. } = self.build_valid_request(&[event], false)?;
        let settings = self.drill.source.settings();
        let schemes = settings.signature.as_deref().unwrap_or_default();
        for name in schemes.iter().filter_map(|scheme| scheme.header.as_ref()) {
            let aliases = settings
                .header_aliases
                .iter()
                .flatten()
                .filter(|(_, canonical)| *canonical == name);
            for name in aliases.map(|(alias, _)| alias).chain([name]) {
                headers.remove(name.parse::<HeaderName>()?);
            }
        }
        Ok(SignedWebhook {
            headers,
            query,
            body: self.drill.sample.build_request(&[event], false).1,
        })
    }

    /// Whether the preset would treat `first` and `second` as duplicates.
    pub fn is_duplicate(&self, first: &SignedWebhook, second: &SignedWebhook) -> bool {
        let extract_keys = |request: &SignedWebhook| {
            let received =
                request.submit_to_source(self.drill.source, &self.drill.url, Timestamp::now());
            let events = received.into_iter().flat_map(|received| received.events);
            let keys = events.flat_map(|event| {
                [Some(event.id), event.guard, event.content.map(|content| content.digest)]
            });
            keys.flatten().collect::<Vec<_>>()
        };
        let second_keys = extract_keys(second);
        extract_keys(first).iter().any(|key| second_keys.contains(key))
    }

    fn sign_request(
        &self,
        signer: &Source,
        (headers, body): (Headers, Bytes),
    ) -> anyhow::Result<SignedWebhook> {
        let url = signer.settings().public_url.as_deref().unwrap_or(self.drill.url.as_str());
        signer.sign_request(body, &headers, url, Timestamp::now()).map_err(|reason| anyhow!(reason))
    }

    pub async fn send_request(&self, request: &SignedWebhook) -> EndpointResponse {
        match self.build_post_request(request).body(request.body.clone()).send().await {
            Ok(response) => Ok(response.status()),
            Err(error) if error.is_timeout() => Err("no answer in time".into()),
            Err(error) => Err(anyhow!(error.without_url()).root_cause().to_string()),
        }
    }

    /// Sends the whole request, and closes the connection without waiting for the response.
    pub async fn send_and_disconnect(&self, request: &SignedWebhook) {
        let sent = Arc::new(Notify::new());
        let on_send = sent.clone();
        let body = Full::new(request.body.clone()).map_frame(move |frame| {
            on_send.notify_one();
            frame
        });
        let post = self.build_post_request(request).header(CONTENT_LENGTH, request.body.len());
        let disconnect = async {
            sent.notified().await;
            tokio::time::sleep(DISCONNECT_DELAY).await;
        };
        tokio::select! {
            _ = post.body(Body::wrap(body)).send() => {}
            () = disconnect => {}
        }
    }

    fn build_post_request(&self, request: &SignedWebhook) -> RequestBuilder {
        let post = self.client.post(request.build_url(&self.drill.url));
        post.headers(request.headers.clone()).timeout(self.drill.timeout)
    }
}

fn append_space(body: &[u8]) -> Bytes {
    [body, b" "].concat().into()
}

/// Returns a copy of `source` with a random secret that is valid as text, hex and base64.
fn build_forged_source(source: &Source) -> anyhow::Result<Source> {
    let mut settings = source.settings().clone();
    let real_secret = settings.secret.iter().flat_map(|secrets| &secrets.0).next();
    let schemes = settings.signature.as_deref().unwrap_or_default();
    let mut prefixes =
        schemes.iter().flat_map(|scheme| scheme.key_prefix.as_deref().unwrap_or_default());
    let prefix = prefixes.find(|prefix| {
        real_secret.is_some_and(|real_secret| real_secret.expose().starts_with(*prefix))
    });
    let secret = format!("{}{:032x}", prefix.map_or("", |prefix| prefix), fastrand::u128(..));
    settings.secret = Some(Secrets(vec![Secret::new(secret)]));
    Source::new(source.name(), settings).map_err(|error| anyhow!(error.message))
}
