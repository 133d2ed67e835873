use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use aws_lc_rs::hmac;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use futures_util::{StreamExt, stream};
use serde::Serialize;
use serde_json::{Value, json};

use super::json_style::JsonStyle;
use super::{LineChannel, LineOptions, LineSharedState, events};
use crate::mock_server::STORED_COUNT_MAX;

const CONCURRENT_REQUESTS_MAX: usize = 8;

#[derive(Clone, Debug, Default, Serialize)]
pub struct LineSendReport {
    pub events: usize,
    pub requests: usize,
    /// Copies sent with `isRedelivery: true`.
    pub redelivered: usize,
    /// Copies sent concurrently with the original.
    pub repeated: usize,
    /// Events that never got a 2xx response before the timeout. The receiver may still have stored them.
    pub given_up: usize,
    pub last_failure: Option<String>,
}

/// One request. Its random choices are made before sending, so that the plan for a seed is independent of
/// timing.
struct PlannedWebhook {
    events: Vec<Value>,
    json_style: JsonStyle,
    client_index: usize,
    is_duplicated: bool,
    is_response_lost: bool,
}

pub async fn send_events(
    shared: &LineSharedState,
    mut outstanding: Vec<Value>,
) -> anyhow::Result<LineSendReport> {
    let options = shared.lock_channel().options.clone();
    let url =
        options.webhook_url.clone().context("there is nowhere to send to; set `webhook_url`")?;
    ensure!(outstanding.iter().all(Value::is_object), "each event must be a JSON object");
    ensure!(
        shared.lock_channel().reply_tokens.len() + outstanding.len() <= STORED_COUNT_MAX,
        "the stand-in is full; restart it"
    );
    outstanding.iter_mut().for_each(events::fill_common_fields);
    let mut report = LineSendReport { events: outstanding.len(), ..LineSendReport::default() };
    let mut delays = options.redelivery_ms.iter();
    loop {
        let plan = plan_requests(&mut shared.lock_channel(), outstanding, report.redelivered > 0);
        outstanding = send_planned_requests(shared, &url, &options, plan, &mut report).await;
        let Some(delay) = delays.next().filter(|_| !outstanding.is_empty()) else { break };
        tokio::time::sleep(Duration::from_millis(*delay)).await;
        outstanding
            .iter_mut()
            .for_each(|event| event["deliveryContext"] = json!({"isRedelivery": true}));
        report.redelivered += outstanding.len();
    }
    Ok(LineSendReport { given_up: outstanding.len(), ..report })
}

fn plan_requests(
    channel: &mut LineChannel,
    mut events: Vec<Value>,
    is_redelivery: bool,
) -> Vec<PlannedWebhook> {
    let LineChannel { options, random, .. } = channel;
    if is_redelivery {
        random.shuffle(&mut events);
    }
    let mut events = events.into_iter().peekable();
    let mut plan = Vec::new();
    while plan.is_empty() || events.peek().is_some() {
        plan.push(PlannedWebhook {
            events: events.by_ref().take(random.u8(1..=options.batch_max.max(1)).into()).collect(),
            json_style: JsonStyle::from_rng(random),
            client_index: random.usize(..2),
            is_duplicated: random.u8(..100) < options.repeat_percent && !is_redelivery,
            is_response_lost: random.u8(..100) < options.lose_percent,
        });
    }
    plan
}

/// Sends each request once, and returns the events that were not acknowledged.
async fn send_planned_requests(
    shared: &LineSharedState,
    url: &str,
    options: &LineOptions,
    plan: Vec<PlannedWebhook>,
    report: &mut LineSendReport,
) -> Vec<Value> {
    let requests = stream::iter(plan).map(|request| async move {
        let post = || post_webhook(shared, url, options, &request);
        let outcome =
            if request.is_duplicated { tokio::join!(post(), post()).0 } else { post().await };
        (request, outcome)
    });
    let mut outstanding = Vec::new();
    for (request, outcome) in requests.buffered(CONCURRENT_REQUESTS_MAX).collect::<Vec<_>>().await {
        report.requests += 1 + usize::from(request.is_duplicated);
        report.repeated += if request.is_duplicated { request.events.len() } else { 0 };
        if let Err(failure) = outcome {
            report.last_failure = Some(format!("{failure:#}"));
            outstanding.extend(request.events);
        }
    }
    outstanding
}

async fn post_webhook(
    shared: &LineSharedState,
    url: &str,
    options: &LineOptions,
    request: &PlannedWebhook,
) -> anyhow::Result<()> {
    for token in request.events.iter().filter_map(|event| event["replyToken"].as_str()) {
        let mut channel = shared.lock_channel();
        let sent_time = channel.reply_tokens.entry(token.into()).or_insert(Some(Instant::now()));
        *sent_time = sent_time.map(|_| Instant::now());
    }
    let body = request.json_style.serialize_value(
        &json!({"destination": events::format_user_id(0), "events": request.events}),
    );
    let signature =
        hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, options.secret.as_bytes()), body.as_bytes());
    let response = shared.clients[request.client_index]
        .post(url)
        .header("content-type", "application/json; charset=utf-8")
        .header("x-line-signature", BASE64_STANDARD.encode(signature))
        .timeout(Duration::from_millis(options.timeout_ms))
        .body(body)
        .send()
        .await?;
    ensure!(response.status().is_success(), "the answer was {}", response.status());
    response.bytes().await?;
    ensure!(!request.is_response_lost, "the answer was lost on its way back");
    Ok(())
}
