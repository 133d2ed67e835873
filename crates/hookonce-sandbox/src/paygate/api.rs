//! The gateway's API. A request passes authentication, fault injection and the idempotency check, in that
//! order.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use aws_lc_rs::digest::{SHA256, digest};
use axum::Router;
use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, Query, State};
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use hookonce_core::paygate::RequestFingerprint;
use serde_json::json;

use super::auth::{get_header, has_bearer};
use super::clock::{DAY, Millis, SECOND};
use super::control::{GatewayCallKind, GatewayFault};
use super::gateway::GatewayState;
use super::response::{GatewayResponse, GatewayResult};
use super::{PaygateSharedState, banks, deposit, request, withdrawal};
use crate::mock_server::build_aborted_response;

const BODY_BYTES_MAX: usize = 16 << 20;
const KEY_LIFETIME: Millis = 7 * DAY;
const SLOW_RESPONSE_DELAY: Millis = 2 * SECOND;

/// The first request with an idempotency key, and its response.
pub struct IdempotencyRecord {
    request_fingerprint: String,
    first_seen: Millis,
    running_until: Millis,
    response: GatewayResponse,
}

pub fn build_router() -> Router<Arc<PaygateSharedState>> {
    let checkout = "This is the sandbox: nothing can be paid here. Upload any picture as the slip.";
    Router::new()
        .route("/checkout/{id}", get(checkout))
        .fallback(handle_request)
        .layer(DefaultBodyLimit::max(BODY_BYTES_MAX))
}

async fn handle_request(
    State(shared): State<Arc<PaygateSharedState>>,
    request: Parts,
    body: Bytes,
) -> Response {
    let mut fault = None;
    let (Ok(response) | Err(response)) =
        shared.update_gateway(|gateway| gateway.route_request(&request, &body, &mut fault));
    match fault {
        Some(GatewayFault::LoseReply) => {
            shared.lock_gateway().lost_response_count += 1;
            return build_aborted_response();
        }
        Some(GatewayFault::Slow) => {
            tokio::time::sleep(Duration::from_millis(SLOW_RESPONSE_DELAY as u64)).await
        }
        _ => {}
    }
    response.into_response()
}

fn build_not_found_error() -> GatewayResponse {
    GatewayResponse::new_rejection(404, "not_found", "there is no such path or order")
}

impl GatewayState {
    fn route_request(
        &mut self,
        request: &Parts,
        body: &Bytes,
        fault: &mut Option<GatewayFault>,
    ) -> GatewayResult {
        let path: Vec<_> = request.uri.path().split('/').skip(1).collect();
        let call = match (request.method.as_str(), &path[..]) {
            ("GET", ["v1", "webhooks", "test-vectors"]) => return Ok(self.build_test_vectors()),
            ("GET", ["v1", "webhooks", "signing-keys"]) => GatewayCallKind::Keys,
            ("GET", ["v1", "pay", ..]) => GatewayCallKind::Read,
            ("POST", ["v1", "pay", "deposits"]) => GatewayCallKind::Deposit,
            ("POST", ["v1", "pay", "deposits", _, "cancel"]) => GatewayCallKind::Cancel,
            ("POST", ["v1", "pay", "deposits", _, "slip"]) => GatewayCallKind::Slip,
            ("POST", ["v1", "pay", "withdrawals"]) => GatewayCallKind::Withdrawal,
            _ => return Err(build_not_found_error()),
        };
        let id = path.get(3).copied().unwrap_or_default();
        match call {
            GatewayCallKind::Keys => self.key_fetches += 1,
            GatewayCallKind::Slip
                if self
                    .deposits
                    .get(id)
                    .is_some_and(|deposit| has_bearer(request, &deposit.slip_token)) => {}
            GatewayCallKind::Slip => {
                let message = "send the deposit's slip_token as the bearer";
                return Err(GatewayResponse::new_rejection(401, "invalid_slip_token", message));
            }
            _ => self.authenticate_request(request, body)?,
        }
        *fault = self.take_next_fault(call, get_header(request, "idempotency-key"));
        match (call, *fault) {
            (_, Some(GatewayFault::Unavailable)) => {
                Err(GatewayResponse::new_retryable_error(503, "unavailable", "try again"))
            }
            (_, Some(GatewayFault::RateLimited)) => {
                Err(GatewayResponse::new_retryable_error(429, "rate_limited", "slow down"))
            }
            (GatewayCallKind::Keys, _) => {
                Ok(GatewayResponse::from_json(200, &self.keys.list_public_keys()))
            }
            (GatewayCallKind::Read, _) => self.handle_read(&path[2..], request),
            _ => self.handle_idempotent_write(call, id, request, body, *fault),
        }
    }

    fn take_next_fault(&mut self, call: GatewayCallKind, key: &str) -> Option<GatewayFault> {
        if let Some((_, fault, times)) =
            self.faults.iter_mut().find(|queued| queued.0 == call && queued.2 > 0)
        {
            *times -= 1;
            return Some(*fault);
        }
        let is_first_post = !key.is_empty() && !self.idempotency_records.contains_key(key);
        let should_lose_response =
            self.options.seed.is_some() && is_first_post && self.derive_rng(key).u8(..8) == 0;
        should_lose_response.then_some(GatewayFault::LoseReply)
    }

    fn handle_idempotent_write(
        &mut self,
        call: GatewayCallKind,
        id: &str,
        request: &Parts,
        body: &Bytes,
        fault: Option<GatewayFault>,
    ) -> GatewayResult {
        let key = get_header(request, "idempotency-key");
        if key.is_empty() {
            return Err(GatewayResponse::new_rejection(
                400,
                "idempotency_key_required",
                "send Idempotency-Key",
            ));
        }
        let fingerprint = if call == GatewayCallKind::Slip {
            let slip = RequestFingerprint::from_slip(get_header(request, "content-type"), body);
            slip.map_err(|error| GatewayResponse::new_rejection(400, "invalid_request", error))?
                .fingerprint
        } else {
            hex::encode(digest(&SHA256, body))
        };
        let content = format!("{} {fingerprint}", request.uri.path());
        let now = self.clock.get_time();
        if let Some(first) = self
            .idempotency_records
            .get(key)
            .filter(|record| now - record.first_seen < KEY_LIFETIME)
        {
            return if first.request_fingerprint != content {
                Err(GatewayResponse::new_rejection(
                    409,
                    "idempotency_key_reused",
                    "this key came with another body",
                ))
            } else if now < first.running_until {
                Err(GatewayResponse::new_retryable_error(
                    409,
                    "idempotency_in_flight",
                    "the first call is running",
                ))
            } else {
                Ok(GatewayResponse { replayed: true, ..first.response.clone() })
            };
        }
        let (Ok(reply) | Err(reply)) = match call {
            _ if fault == Some(GatewayFault::InsufficientBalance) => {
                Err(withdrawal::build_insufficient_balance_error())
            }
            GatewayCallKind::Deposit => self.create_deposit(body),
            GatewayCallKind::Withdrawal => self.create_withdrawal(body),
            GatewayCallKind::Slip => {
                self.with_deposit(id, |deposit, gateway| deposit.accept_slip(gateway, fingerprint))
            }
            _ if !self.deposits.contains_key(id) => Err(build_not_found_error()),
            _ => self.with_deposit(id, deposit::Deposit::cancel_for_merchant),
        };
        let running_until =
            if fault == Some(GatewayFault::Slow) { now + SLOW_RESPONSE_DELAY } else { Millis::MIN };
        let first = IdempotencyRecord {
            request_fingerprint: content,
            first_seen: now,
            running_until,
            response: reply.clone(),
        };
        self.idempotency_records.insert(key.into(), first);
        Ok(reply)
    }

    fn handle_read(&mut self, path: &[&str], request: &Parts) -> GatewayResult {
        let invalid =
            |message: &str| GatewayResponse::new_rejection(400, "invalid_request", message);
        let Query(query) = Query::<HashMap<String, String>>::try_from_uri(&request.uri)
            .map_err(|_| invalid("the query cannot be read"))?;
        let parameter = |name| query.get(name).ok_or_else(|| invalid(&format!("give ?{name}=")));
        self.order_reads += u64::from(path.len() == 2);
        Ok(match path {
            ["banks"] => GatewayResponse::from_items(banks::list_banks()),
            ["balance"] => GatewayResponse::from_json(200, &self.balance.to_json()),
            ["senders"] => {
                let known_senders =
                    self.senders.get(parameter("end_user_ref")?).into_iter().flatten();
                GatewayResponse::from_items(
                    known_senders.map(|(id, account)| account.to_masked_json(Some(id))),
                )
            }
            ["quote"] => {
                let amount = parameter("amount_minor")?.parse();
                let amount = amount.map_err(|_| invalid("amount_minor must be an integer"))?;
                request::check_amount(amount)?;
                let (fee, surcharge) = match parameter("channel")?.as_str() {
                    "withdrawal" => (withdrawal::FEE_MINOR, withdrawal::FEE_MINOR),
                    "deposit" => (deposit::calculate_fee(amount), 0),
                    _ => return Err(invalid("channel must be deposit or withdrawal")),
                };
                let quote = json!({
                    "currency": "THB", "amount_minor": amount, "fee_total_minor": fee,
                    "amount_total_minor": amount + surcharge,
                });
                GatewayResponse::from_json(200, &quote)
            }
            ["deposits", id] => {
                self.deposits.get(*id).ok_or_else(build_not_found_error)?.to_response(self, 200)
            }
            ["withdrawals", id] => GatewayResponse::from_json(
                200,
                &self.withdrawals.get(*id).ok_or_else(build_not_found_error)?.to_json(),
            ),
            _ => return Err(build_not_found_error()),
        })
    }
}
