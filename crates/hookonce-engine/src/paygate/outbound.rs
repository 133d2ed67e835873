//! `/out`: signs and retries the application's calls, and makes them idempotent.

use std::time::Duration;

use bytes::Bytes;
use hookonce_core::delivery::Seq;
use hookonce_core::event::Order;
use hookonce_core::paygate::{FetchedOrder, RequestFingerprint, ResponseClass};
use hookonce_store::{
    BeginCallResult, CALL_LEASE_DURATION, Call, CallAttemptResult, CallState, NewCall,
};
use http::{HeaderMap, Method, Response, StatusCode, header};
use reqwest::Url;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::PaygateClient;
use super::api::{
    ATTEMPT_TIMEOUT, CallAttempt, PaygateApi, PaygateRequest, RetryDeadline, is_replay,
};
use super::response::{OutboundError, OutcomeHeader, add_outcome_header};

/// The size limit of a stored body. A slip's body is limited by `body_bytes_max`.
const JSON_BYTES_MAX: usize = 256 << 10;
/// An attempt starts within this time of requesting its lease, or not at all: this process may have
/// been suspended while another caller took the lease over.
const ATTEMPT_START_DELAY_MAX: Duration = Duration::from_secs(5);
const _: () = assert!(
    ATTEMPT_START_DELAY_MAX.as_secs() + ATTEMPT_TIMEOUT.as_secs() < CALL_LEASE_DURATION.as_secs()
);
/// The bounds on the interval at which a caller polls for a lease that another caller holds.
const LEASE_POLL_INTERVAL_MIN: Duration = Duration::from_millis(10);
const LEASE_POLL_INTERVAL_MAX: Duration = Duration::from_millis(250);

pub struct OutboundCall {
    pub source: String,
    pub method: Method,
    /// The gateway's path, as the caller wrote it.
    pub path: String,
    pub query: Option<String>,
    pub headers: HeaderMap,
    pub body: Bytes,
}

type OutboundResult = Result<Response<Bytes>, OutboundError>;

/// The resource that a POST's path refers to.
struct CallTarget<'a> {
    /// The kind of order that it creates or acts on.
    kind: Option<&'a str>,
    /// The path of the order that it acts on. Without one, it may create something.
    order_path: Option<&'a str>,
    is_slip: bool,
}

impl PaygateClient {
    /// Once `stop` is cancelled, no retry starts.
    pub async fn execute_call(
        &self,
        call: OutboundCall,
        stop: &CancellationToken,
    ) -> OutboundResult {
        match self.dispatch_call(&call, stop).await {
            Err(rejection) => Err(self.check_rejection(&call.headers, rejection).await),
            response => response,
        }
    }

    /// An invalid request is `refused` only if no other call under its `Idempotency-Key` can have
    /// an effect, since the caller releases the money that it holds for that key.
    pub(super) async fn check_rejection(
        &self,
        headers: &HeaderMap,
        rejection: OutboundError,
    ) -> OutboundError {
        let key = headers.get("idempotency-key").and_then(|key| key.to_str().ok());
        let Some(key) = key.filter(|_| rejection.is_invalid_request()) else { return rejection };
        match self
            .store
            .is_call_key_in_use(self.api.source_with_routes.get_stored_name(), key)
            .await
        {
            Ok(false) => rejection,
            Ok(true) => OutboundError::KeyReused,
            Err(error) => error.into(),
        }
    }

    async fn dispatch_call(&self, call: &OutboundCall, stop: &CancellationToken) -> OutboundResult {
        let api = &self.api;
        let url = api.build_url(&call.path, call.query.as_deref());
        // Two spellings of one path would derive two keys, and `..` could leave `api_url`.
        let is_canonical = url.path().ends_with(&call.path)
            && call.path.split('/').skip(1).all(|part| !part.is_empty());
        if !is_canonical {
            return Err(OutboundError::InvalidPath);
        }
        let deadline = RetryDeadline { deadline: Instant::now() + api.settings().wait.0, stop };
        match call.method {
            Method::GET => self.execute_read(url, deadline).await,
            Method::POST => self.execute_write(call, url, deadline).await,
            _ => Err(OutboundError::MethodNotAllowed),
        }
    }

    async fn execute_read(&self, url: Url, deadline: RetryDeadline<'_>) -> OutboundResult {
        let attempt = self.api.send_with_retries(&PaygateRequest::from_url(url), deadline).await;
        let is_rejection =
            attempt.response.as_ref().is_some_and(|(response, _)| !is_auth_failure(response));
        forward_response(attempt, is_rejection)
    }

    async fn execute_write(
        &self,
        call: &OutboundCall,
        url: Url,
        deadline: RetryDeadline<'_>,
    ) -> OutboundResult {
        let api = &self.api;
        let mut request = PaygateRequest::from_url(url);
        let target = CallTarget::new(api, &call.path);
        let header = |name: &str| call.headers.get(name).and_then(|value| value.to_str().ok());
        let content_type = header("content-type")
            .filter(|value| target.is_slip && value.to_ascii_lowercase().starts_with("multipart/"));
        request.content_type = content_type.unwrap_or("application/json").into();
        let call_record = build_new_call(api, call, &target, &request.content_type)?;

        if let Some(deposit) = target.order_path.filter(|_| target.is_slip) {
            request.slip_token = header("hookonce-slip-token").map(Into::into);
            if request.slip_token.is_none() {
                // The token authorizes any holder to upload, so it is fetched each time rather than
                // stored.
                let read = self.execute_read(api.build_url(deposit, None), deadline).await?;
                if !read.status().is_success() {
                    // The failed read says nothing about an earlier upload of this slip.
                    let key = call_record.caller_key.as_ref().unwrap_or(&call_record.content_key);
                    let is_in_use = self.store.is_call_key_in_use(&call_record.source, key).await?;
                    return Ok(if is_in_use {
                        add_outcome_header(read, OutcomeHeader::Unknown)
                    } else {
                        read
                    });
                }
                request.slip_token = api.parse_order(&read).and_then(|deposit| deposit.slip_token);
            }
        }
        request.method = Method::POST;
        request.is_order_creation = target.kind.is_some() && target.order_path.is_none();
        request.body = call.body.clone();
        self.send_with_retries(call_record, request, &target, deadline).await
    }

    /// Acquires a lease before every attempt and records every result, so that no attempt overlaps or
    /// follows a rejection that any caller on any node has received.
    async fn send_with_retries(
        &self,
        mut call_record: NewCall,
        mut request: PaygateRequest,
        target: &CallTarget<'_>,
        deadline: RetryDeadline<'_>,
    ) -> OutboundResult {
        let mut attempt_count = 0;
        let mut poll_interval = LEASE_POLL_INTERVAL_MIN;
        loop {
            let requested_ms = self.api.now_ms();
            let start_result = self.store.begin_call(call_record.clone()).await.map_err(|error| {
                if attempt_count == 0 {
                    error.into()
                } else {
                    OutboundError::with_unknown_outcome(error.to_string())
                }
            });
            let (stored, lease_token) = match start_result? {
                BeginCallResult::Send { call, lease_token } => (call, lease_token),
                BeginCallResult::Leased(seq) => {
                    call_record.joined_seq = Some(seq);
                    if !deadline.wait_for_retry(poll_interval).await {
                        return Err(OutboundError::with_unknown_outcome(format!(
                            "call {seq} is still in flight"
                        )));
                    }
                    poll_interval = LEASE_POLL_INTERVAL_MAX.min(2 * poll_interval);
                    continue;
                }
                BeginCallResult::Closed(seq) => {
                    return Err(OutboundError::with_unknown_outcome(format!(
                        "call {seq} was closed before its retry"
                    )));
                }
                BeginCallResult::KeyExpired(stored) => {
                    return self.fetch_existing_order(target, stored, deadline).await;
                }
                BeginCallResult::Rejected(stored) => {
                    return Err(OutboundError::PreviouslyRejected {
                        detail: stored.detail.unwrap_or_default(),
                        response: stored.rejection,
                    });
                }
                BeginCallResult::KeyReused => return Err(OutboundError::KeyReused),
                BeginCallResult::BlockedByUnresolved(other) => {
                    return Err(OutboundError::ReferenceUnresolved(other.seq));
                }
                BeginCallResult::Paid(other) => {
                    return Err(OutboundError::ReferenceUsed(other.seq));
                }
            };
            call_record.joined_seq = Some(stored.seq);
            let start_delay = Duration::from_millis(self.api.now_ms().abs_diff(requested_ms));
            if start_delay > ATTEMPT_START_DELAY_MAX {
                let detail = format!("not sent: acquiring the lease took {start_delay:?}");
                let completion = CallAttemptResult::NoEffect(CallState::Unresolved);
                self.store
                    .end_call(stored.seq, completion, lease_token, detail.clone(), None)
                    .await?;
                return Err(OutboundError::with_unknown_outcome(detail));
            }
            request.idempotency_key.clone_from(&stored.key);
            if let Some(body) = &stored.body {
                request.body = body.clone();
            }
            attempt_count += 1;
            let attempt = self
                .api
                .attempt_request(&request, deadline.get_attempt_timeout(), attempt_count)
                .await;
            let state = self.record_attempt(&stored, lease_token, target.kind, &attempt).await;
            if attempt.is_retryable() && deadline.wait_for_retry(attempt.retry_delay).await {
                continue;
            }
            if state == CallState::Unresolved {
                tracing::warn!(
                    source = self.api.source_with_routes.name(),
                    call = stored.seq,
                    "a call's outcome is unknown; see `hookonce calls`"
                );
            }
            return forward_response(attempt, state == CallState::Rejected);
        }
    }

    /// Releases the lease, and returns the call's state.
    async fn record_attempt(
        &self,
        call: &Call,
        lease_token: Seq,
        kind: Option<&str>,
        attempt: &CallAttempt,
    ) -> CallState {
        let source = self.api.source_with_routes.name();
        let ending = classify_attempt(&self.api, kind, attempt);
        if let (CallAttemptResult::Done(Some((order, _))), Some(first)) = (&ending, &call.order)
            && order.id != *first
        {
            tracing::error!(
                source,
                first,
                second = order.id,
                "the gateway made a second order under one key; check `key_life`"
            );
        }
        let response_code = attempt.response.as_ref().and_then(|(response, class)| match class {
            ResponseClass::Rejected(failure) | ResponseClass::RejectedBeforeProcessing(failure) => {
                failure.to_response_code(response.status().as_u16())
            }
            _ => None,
        });
        let detail = attempt.detail.clone();
        let recorded = self.store.end_call(call.seq, ending, lease_token, detail, response_code);
        // If the store cannot record the result, the caller still gets the gateway's response.
        let (state, admitted) = recorded.await.unwrap_or((CallState::Unresolved, Vec::new()));
        self.metrics.record_ingested_events(source, &admitted);
        state
    }

    /// Responds to a call that is too old to send with the current state of its order.
    async fn fetch_existing_order(
        &self,
        target: &CallTarget<'_>,
        call: Call,
        deadline: RetryDeadline<'_>,
    ) -> OutboundResult {
        let order = target.kind.zip(call.order).map(|(kind, id)| Order { kind: kind.into(), id });
        let url = order
            .and_then(|order| self.api.build_order_url(&order).ok())
            .ok_or(OutboundError::KeyExpired(call.seq))?;
        let attempt = self.api.send_with_retries(&PaygateRequest::from_url(url), deadline).await;
        let mut response = forward_response(attempt, false)?;
        response
            .headers_mut()
            .insert("idempotent-replay", header::HeaderValue::from_static("true"));
        Ok(response)
    }
}

impl<'a> CallTarget<'a> {
    fn new(api: &'a PaygateApi, path: &'a str) -> CallTarget<'a> {
        let found = api.settings().list_order_paths().into_iter().find_map(|paths| {
            if path == paths.create_path {
                return Some((paths.kind, None));
            }
            let id =
                path.strip_prefix(paths.collection_path)?.strip_prefix('/')?.split('/').next()?;
            Some((paths.kind, Some(&path[..paths.collection_path.len() + 1 + id.len()])))
        });
        let (kind, order_path) = found.unzip();
        // A slip must not be stored, even under a path that the settings do not list.
        CallTarget { kind, order_path: order_path.flatten(), is_slip: path.ends_with("/slip") }
    }
}

fn build_new_call(
    api: &PaygateApi,
    call: &OutboundCall,
    target: &CallTarget,
    content_type: &str,
) -> Result<NewCall, OutboundError> {
    let own_key = call.headers.get("idempotency-key").map(|key| {
        let key = key.to_str().ok().filter(|key| (1..=255).contains(&key.len()));
        key.map(String::from).ok_or(OutboundError::InvalidKey)
    });
    let content = match target.is_slip {
        true => {
            tokio::task::block_in_place(|| RequestFingerprint::from_slip(content_type, &call.body))?
        }
        false if call.body.len() > JSON_BYTES_MAX => {
            return Err(OutboundError::TooLarge(JSON_BYTES_MAX));
        }
        false => RequestFingerprint::from_json(&call.body, &api.settings().reference_fields)?,
    };
    let may_create = target.order_path.is_none() && !target.is_slip;
    if may_create && own_key.is_none() && content.merchant_reference.is_none() {
        return Err(OutboundError::MissingReference);
    }
    let query = call.query.as_ref().filter(|query| !query.is_empty());
    Ok(NewCall {
        source: api.source_with_routes.get_stored_name().into(),
        is_single_payout: target.kind == Some("withdrawal") && may_create && own_key.is_none(),
        caller_key: own_key.transpose()?,
        path: call.path.clone(),
        content_key: content.derive_idempotency_key(
            &query.map_or(call.path.clone(), |query| format!("{}?{query}", call.path)),
        ),
        reference: content.merchant_reference,
        body: (!target.is_slip).then(|| call.body.clone()),
        ttl_ms: api.settings().get_usable_key_ttl_ms(),
        joined_seq: None,
    })
}

fn classify_attempt(
    api: &PaygateApi,
    kind: Option<&str>,
    attempt: &CallAttempt,
) -> CallAttemptResult {
    let Some((response, class)) = &attempt.response else { return CallAttemptResult::Unknown };
    match class {
        ResponseClass::Success => CallAttemptResult::Done(kind.zip(api.parse_order(response)).map(
            |(kind, FetchedOrder { order_status, .. })| {
                (Order { kind: kind.into(), id: order_status.id.clone() }, order_status)
            },
        )),
        ResponseClass::Rejected(_) => CallAttemptResult::Rejected,
        ResponseClass::Retry(_) if attempt.is_throttled() => {
            CallAttemptResult::NoEffect(CallState::Unresolved)
        }
        ResponseClass::Retry(_) => CallAttemptResult::Unknown,
        // The gateway knows the key from a call that we do not, as after a restore.
        ResponseClass::RejectedBeforeProcessing(_) if response.status() == StatusCode::CONFLICT => {
            CallAttemptResult::Unknown
        }
        // The gateway may have failed after it created the order, even if it returns this error
        // repeatedly.
        ResponseClass::RejectedBeforeProcessing(_) if !response.status().is_client_error() => {
            CallAttemptResult::Unknown
        }
        // A replay is the response to the first attempt.
        ResponseClass::RejectedBeforeProcessing(_) if is_replay(response) => {
            CallAttemptResult::Rejected
        }
        ResponseClass::RejectedBeforeProcessing(failure)
            if is_auth_failure(response) || failure.code.is_none() =>
        {
            CallAttemptResult::NoEffect(CallState::Closed)
        }
        ResponseClass::RejectedBeforeProcessing(_) => {
            CallAttemptResult::NoEffect(CallState::Rejected)
        }
    }
}

/// Whether the gateway rejected our credentials rather than the caller's request.
fn is_auth_failure(response: &Response<Bytes>) -> bool {
    matches!(response.status(), StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN)
}

fn forward_response(attempt: CallAttempt, is_rejection: bool) -> OutboundResult {
    match attempt.response {
        Some((response, ResponseClass::Success)) => {
            Ok(add_outcome_header(response, OutcomeHeader::Done))
        }
        None | Some((_, ResponseClass::Retry(_))) => {
            Err(OutboundError::Unknown { detail: attempt.detail, retry_delay: attempt.retry_delay })
        }
        Some((response, _)) if is_rejection => {
            Ok(add_outcome_header(response, OutcomeHeader::Rejected))
        }
        Some((response, _)) => Ok(add_outcome_header(response, OutcomeHeader::Unknown)),
    }
}
