//! `POST /sandbox/control`. One type is the JSON body, the library call and the command line.

use std::sync::Arc;

use anyhow::ensure;
use axum::extract::State;
use axum::routing::post;
use axum::{Json, Router};
use serde::{Deserialize, Deserializer, Serialize, de};
use serde_json::{Value, json};

use super::PaygateSharedState;
use super::clock::{DAY, Millis, SECOND};
use super::gateway::{GatewayState, GatewayTimer};
use super::request::AMOUNT_MINOR_MAX;
use super::response::GatewayResponse;
use super::script::{OrderScript, ScriptAction};

const ROTATION_NOTICE: Millis = 7 * DAY;

#[derive(Debug, Clone, Serialize, Deserialize, clap::Subcommand)]
#[serde(tag = "do", rename_all = "kebab-case")]
pub enum ControlCommand {
    /// Set the script of the next order
    Next {
        /// A script's name or its JSON; an unknown name prints the valid names
        #[serde(deserialize_with = "deserialize_script")]
        script: OrderScript,
        /// Reserve the script for the order with this merchant_reference
        #[arg(long)]
        reference: Option<String>,
    },
    /// Apply an action to an order now
    Order {
        id: String,
        #[command(subcommand)]
        #[serde(flatten)]
        action: ScriptAction,
    },
    /// Inject a fault into the next calls of one kind
    Fail {
        call: GatewayCallKind,
        fault: GatewayFault,
        /// The number of calls; 0 removes the fault
        #[arg(long, default_value_t = 1)]
        #[serde(default = "get_default_times")]
        times: u32,
    },
    /// Advance the clock; signatures still use real time
    Jump {
        /// Such as 90s, 15m, 72h or 8d
        #[arg(value_name = "SPAN", value_parser = parse_span_seconds)]
        seconds: u32,
    },
    /// Add to the merchant's available balance, without a deposit
    Fund { amount_minor: i64 },
    /// Announce a new webhook key, which signs from 7 days on
    RotateKey {
        /// Sign with it at once, and announce nothing
        #[arg(long)]
        #[serde(default)]
        now: bool,
    },
    /// Send webhooks to this URL
    WebhookUrl { url: String },
    /// Pause webhook delivery
    Hold,
    /// Resume webhook delivery
    Release,
    /// Send an event's webhook again
    Resend { event_id: String },
    /// Show the merchant's balance, each user's expected balance, and counters
    Books,
    /// Show every order
    Orders,
    /// Show every webhook's body, oldest first
    Events,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum GatewayCallKind {
    Deposit,
    Cancel,
    Slip,
    Withdrawal,
    /// Any GET under /v1/pay
    Read,
    /// The list of signing keys
    Keys,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum GatewayFault {
    /// A retryable 503
    Unavailable,
    /// A retryable 429
    RateLimited,
    /// A 402, regardless of the balance
    InsufficientBalance,
    /// Process the request, then abort the connection
    LoseReply,
    /// Take 2 s, during which a duplicate request gets 409 idempotency_in_flight
    Slow,
}

pub fn build_router() -> Router<Arc<PaygateSharedState>> {
    // `Json` requires its content type, which a web page cannot send cross-origin without a CORS preflight.
    let handle = async |State(shared): State<Arc<PaygateSharedState>>,
                        Json(control): Json<ControlCommand>| {
        let result = shared.update_gateway(|gateway| gateway.execute_control(control));
        result
            .map(Json)
            .map_err(|error| GatewayResponse::new_rejection(422, "cannot_do_that", error))
    };
    Router::new().route("/sandbox/control", post(handle))
}

impl GatewayState {
    pub fn execute_control(&mut self, control: ControlCommand) -> anyhow::Result<Value> {
        match control {
            ControlCommand::Next { script, reference } => {
                self.scripts.push_back((reference, script))
            }
            ControlCommand::Order { id, action } => self.apply_action(&id, action)?,
            ControlCommand::Fail { call, fault, times } => {
                let is_applicable = fault != GatewayFault::InsufficientBalance
                    || call == GatewayCallKind::Withdrawal;
                ensure!(is_applicable, "only a withdrawal can be refused for its balance");
                self.faults.retain(|queued| queued.2 > 0 && (queued.0, queued.1) != (call, fault));
                self.faults.push((call, fault, times));
            }
            ControlCommand::Jump { seconds } => self.advance_clock(Millis::from(seconds) * SECOND),
            ControlCommand::Fund { amount_minor } => {
                let in_range = (1..=AMOUNT_MINOR_MAX).contains(&amount_minor);
                ensure!(in_range, "the amount must be from 1 to {AMOUNT_MINOR_MAX}");
                self.balance.available += amount_minor;
                self.balance.funded += amount_minor;
            }
            ControlCommand::RotateKey { now } => return self.rotate_key(now),
            ControlCommand::WebhookUrl { url } => self.outbox.set_url(&url)?,
            ControlCommand::Hold => self.outbox.is_paused = true,
            ControlCommand::Release => self.outbox.is_paused = false,
            ControlCommand::Resend { event_id } => {
                self.outbox.resend_event(&event_id, self.clock.get_time())?
            }
            ControlCommand::Books => return Ok(self.build_ledger_report()),
            ControlCommand::Orders => {
                let deposits = self.deposits.values().map(|deposit| {
                    let mut snapshot = deposit.to_json(self);
                    snapshot["client"] = json!(deposit.order.client);
                    snapshot
                });
                return Ok(deposits
                    .chain(self.withdrawals.values().map(|withdrawal| withdrawal.to_json()))
                    .collect());
            }
            ControlCommand::Events => {
                let events = self.outbox.list_bodies().map(serde_json::from_str::<Value>);
                return Ok(events.collect::<Result<_, _>>()?);
            }
        }
        Ok(json!({"done": true}))
    }

    fn rotate_key(&mut self, now: bool) -> anyhow::Result<Value> {
        let (key_index, kid) = self.keys.publish_next_key()?;
        if now {
            self.keys.activate_key(key_index);
        } else {
            self.schedule_timer(ROTATION_NOTICE, GatewayTimer::SwitchKey(key_index));
            let object = json!({
                "id": kid, "status": "announced", "version": 1, "is_terminal": true,
                "kid": kid, "starts_at": self.clock.format_time(self.clock.get_time() + ROTATION_NOTICE),
            });
            self.emit_event("webhook.key.rotating", object);
        }
        Ok(json!({"kid": kid}))
    }
}

fn get_default_times() -> u32 {
    1
}

fn deserialize_script<'de, D: Deserializer<'de>>(input: D) -> Result<OrderScript, D::Error> {
    match Value::deserialize(input)? {
        Value::String(name) => name.parse().map_err(de::Error::custom),
        script => serde_json::from_value(script).map_err(de::Error::custom),
    }
}

fn parse_span_seconds(text: &str) -> Result<u32, String> {
    let days = jiff::SpanRelativeTo::days_are_24_hours();
    let span = text.parse::<jiff::Span>().and_then(|span| span.to_duration(days));
    let seconds = span.ok().and_then(|span| span.as_secs().try_into().ok());
    seconds.ok_or_else(|| "give a span such as 90s, 15m, 72h or 8d".into())
}
