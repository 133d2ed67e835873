//! The public listener: a request is read, verified and stored before its response is sent.

mod body_reader;
pub mod rejection_log;
pub(crate) mod signing_keys;
pub(crate) mod verification_results;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use hookonce_core::rules::{EventOutcome, PreparedEvent};
use hookonce_core::settings::SourceWithRoutes;
use hookonce_core::source::{self, SigningKeys, VerificationError};
use hookonce_store::StoreError;
use http::{HeaderValue, Request, Response, StatusCode, header};
use http_body_util::Full;
use hyper::body::Incoming;
use jiff::Timestamp;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::ingest::body_reader::{BodyReadError, BodyReader, BufferedRequest};
use crate::{Engine, Listener};

/// Above this size, verifying and splitting a body take long enough to delay other requests.
const INLINE_BYTES_MAX: usize = 256 << 10;
/// The limit on events waiting for the store. Small and large requests each have this many permits, so
/// that large ones cannot starve small ones.
const WAITING_EVENTS_MAX: usize = 2048;
const SMALL_EVENTS_MAX: usize = 32;
/// The timeout for acquiring event permits, which leaves time to respond within LINE's 2 s.
const ADMISSION_TIMEOUT: Duration = Duration::from_secs(1);
const STORE_TIMEOUT: Duration = Duration::from_secs(10);
/// The limit on attempts to ingest a request during which the settings change.
const INGEST_ATTEMPTS_MAX: usize = 3;

/// Limits the memory that requests may use. Over the limits, the response is 503.
pub struct AdmissionControl {
    reader: BodyReader,
    small_request_permits: Arc<Semaphore>,
    large_request_permits: Arc<Semaphore>,
}

impl AdmissionControl {
    pub fn new(body_bytes_max: usize) -> AdmissionControl {
        AdmissionControl {
            reader: BodyReader::new(body_bytes_max),
            small_request_permits: Arc::new(Semaphore::new(WAITING_EVENTS_MAX)),
            large_request_permits: Arc::new(Semaphore::new(WAITING_EVENTS_MAX)),
        }
    }

    async fn prepare_with_permits(
        &self,
        source_with_routes: &Arc<SourceWithRoutes>,
        request: &BufferedRequest,
        keys: &SigningKeys,
    ) -> Result<(PreparedRequest, OwnedSemaphorePermit), IngestError> {
        // Estimate the event count from the body size first, since splitting multiplies the memory use.
        let mut permits = self.acquire_event_permits(request.body.len().div_ceil(1024)).await?;
        let prepared = prepare_request(source_with_routes, request, keys)?;
        if prepared.events.len() > permits.num_permits() {
            drop(permits);
            permits = self.acquire_event_permits(prepared.events.len()).await?;
        }
        Ok((prepared, permits))
    }

    /// A request takes at most half of the permits, to leave some for other requests.
    async fn acquire_event_permits(
        &self,
        count: usize,
    ) -> Result<OwnedSemaphorePermit, IngestError> {
        let semaphore = if count <= SMALL_EVENTS_MAX {
            &self.small_request_permits
        } else {
            &self.large_request_permits
        };
        let permits =
            semaphore.clone().acquire_many_owned(count.min(WAITING_EVENTS_MAX / 2) as u32);
        let permits = tokio::time::timeout(ADMISSION_TIMEOUT, permits).await;
        permits.ok().and_then(Result::ok).ok_or(IngestError::Overloaded)
    }
}

/// Why a request is not acknowledged.
#[derive(Debug, thiserror::Error)]
enum IngestError {
    #[error("no source has this name; the URL is /in/<source>")]
    UnknownSource,
    #[error(transparent)]
    BodyRead(#[from] BodyReadError),
    #[error(transparent)]
    Verification(#[from] VerificationError),
    #[error("the sender's signing keys are not at hand: {0}")]
    KeysUnavailable(String),
    #[error("more requests are waiting than memory allows")]
    Overloaded,
    #[error(transparent)]
    Store(#[from] StoreError),
}

impl IngestError {
    fn is_signature_failure(&self) -> bool {
        match self {
            IngestError::Verification(VerificationError::ClockSkew { .. })
            | IngestError::KeysUnavailable(_) => true,
            IngestError::Verification(error) => error.get_status() == StatusCode::UNAUTHORIZED,
            _ => false,
        }
    }

    fn get_status_and_reason(&self) -> (StatusCode, &'static str) {
        match self {
            IngestError::UnknownSource => (StatusCode::NOT_FOUND, "unknown_source"),
            IngestError::BodyRead(BodyReadError::TooLarge(_)) => {
                (StatusCode::PAYLOAD_TOO_LARGE, "too_large")
            }
            IngestError::BodyRead(BodyReadError::Incomplete) => {
                (StatusCode::REQUEST_TIMEOUT, "incomplete")
            }
            IngestError::Verification(error) => (error.get_status(), error.get_reason()),
            IngestError::KeysUnavailable(_) => {
                (StatusCode::SERVICE_UNAVAILABLE, "keys_unavailable")
            }
            IngestError::Overloaded | IngestError::BodyRead(BodyReadError::MemoryExhausted) => {
                (StatusCode::SERVICE_UNAVAILABLE, "overloaded")
            }
            IngestError::Store(_) => (StatusCode::SERVICE_UNAVAILABLE, "store_unavailable"),
        }
    }
}

/// A verified request, ready for the store.
struct PreparedRequest {
    events: Vec<PreparedEvent>,
    response: Response<Bytes>,
    refresh_keys: bool,
}

impl Engine {
    /// Serves `/in/<source>` and `/healthz` until the gateway stops.
    pub async fn serve_public(self: Arc<Self>, listener: Listener) {
        let stop = self.stopping.clone();
        let engine = self.clone();
        let service = hyper::service::service_fn(move |request| {
            let engine = engine.clone();
            async move { Ok::<_, Infallible>(engine.handle_request(request).await.map(Full::new)) }
        });
        let flushing = self.verifications.flush_until_cancelled(&self.store, &self.stopping);
        tokio::join!(crate::serve_http(listener, service, stop), flushing);
        self.verifications.flush_results(&self.store).await;
    }

    async fn handle_request(self: &Arc<Self>, request: Request<Incoming>) -> Response<Bytes> {
        let started = Instant::now();
        let Some(name) = request.uri().path().strip_prefix("/in/") else {
            let healthy = request.uri().path() == "/healthz";
            return if healthy {
                build_text_response(StatusCode::OK, "ok")
            } else {
                build_text_response(StatusCode::NOT_FOUND, "not_found")
            };
        };
        let settings = self.settings();
        let source_with_routes = settings.sources.get(name.trim_end_matches('/'));
        let result = match source_with_routes {
            Some(source_with_routes) => {
                self.ingest_request(source_with_routes, request, settings.server.body_bytes_max)
                    .await
            }
            None => Err(IngestError::UnknownSource),
        };
        let source = source_with_routes.map_or("", |source_with_routes| source_with_routes.name());
        result
            .inspect(|_| self.metrics.record_acknowledgement(source, started.elapsed()))
            .unwrap_or_else(|rejection| {
                let (status, reason) = rejection.get_status_and_reason();
                self.metrics.record_rejection(source, reason);
                if let Some(source_with_routes) =
                    source_with_routes.filter(|_| rejection.is_signature_failure())
                {
                    self.verifications.record_failure(source_with_routes.get_stored_name());
                }
                self.rejections.record_rejection(
                    source,
                    status.as_u16(),
                    reason,
                    rejection.to_string(),
                );
                let mut response = build_text_response(status, reason);
                if matches!(
                    rejection,
                    IngestError::BodyRead(
                        BodyReadError::TooLarge(_) | BodyReadError::MemoryExhausted
                    )
                ) {
                    // Part of the body may be unread, so the client must not reuse the connection.
                    response
                        .headers_mut()
                        .insert(header::CONNECTION, HeaderValue::from_static("close"));
                }
                response
            })
    }

    async fn ingest_request(
        self: &Arc<Self>,
        source_with_routes: &Arc<SourceWithRoutes>,
        request: Request<Incoming>,
        bytes_max: usize,
    ) -> Result<Response<Bytes>, IngestError> {
        let request =
            Arc::new(self.admission_control.reader.read_request(request, bytes_max).await?);
        let mut result = self.verify_and_store(source_with_routes, &request).await;
        for _ in 1..INGEST_ATTEMPTS_MAX {
            if matches!(result, Err(IngestError::Store(StoreError::Outdated))) {
                let source_with_routes = self
                    .settings()
                    .sources
                    .get(source_with_routes.name())
                    .cloned()
                    .ok_or(IngestError::UnknownSource)?;
                result = self.verify_and_store(&source_with_routes, &request).await;
            }
        }
        result
    }

    async fn verify_and_store(
        self: &Arc<Self>,
        source_with_routes: &Arc<SourceWithRoutes>,
        request: &Arc<BufferedRequest>,
    ) -> Result<Response<Bytes>, IngestError> {
        let (PreparedRequest { events, response, refresh_keys }, permits) =
            self.verify_request(source_with_routes, request).await?;
        if events.is_empty() {
            return Ok(response);
        }
        // Only after the return above, since a handshake may be unsigned.
        self.verifications.record_success(source_with_routes.get_stored_name());
        // This task holds the permits too, so that they also run out when the CPU is the bottleneck.
        let permits = Arc::new((permits, request.clone()));
        let stored = self.store.ingest_events(events, Box::new(permits.clone()));
        let stored = tokio::time::timeout(STORE_TIMEOUT, stored);
        let admitted =
            stored.await.map_err(|_| StoreError::Unavailable("it does not answer".into()))??;
        self.metrics.record_ingested_events(source_with_routes.name(), &admitted);
        let has_new_event = admitted.iter().any(|event| event.outcome != EventOutcome::Duplicate);
        if let Some(list) =
            source_with_routes.source.key_list().filter(|_| refresh_keys && has_new_event)
        {
            tokio::spawn(self.clone().refresh_signing_keys(list.clone()));
        }
        Ok(response)
    }

    /// Also returns the permits for the request's events.
    async fn verify_request(
        self: &Arc<Self>,
        source_with_routes: &Arc<SourceWithRoutes>,
        request: &BufferedRequest,
    ) -> Result<(PreparedRequest, OwnedSemaphorePermit), IngestError> {
        let Some(list) = source_with_routes.source.key_list() else {
            return self
                .admission_control
                .prepare_with_permits(source_with_routes, request, &SigningKeys::default())
                .await;
        };
        let keys = self.get_cached_signing_keys(&list.url);
        match self.admission_control.prepare_with_permits(source_with_routes, request, &keys).await
        {
            Err(IngestError::Verification(VerificationError::UnknownKey)) => {
                let keys = Box::pin(self.fetch_newer_signing_keys(list, &keys)).await;
                self.admission_control
                    .prepare_with_permits(
                        source_with_routes,
                        request,
                        &*keys.map_err(IngestError::KeysUnavailable)?,
                    )
                    .await
            }
            other => other,
        }
    }
}

fn prepare_request(
    source_with_routes: &Arc<SourceWithRoutes>,
    request: &BufferedRequest,
    keys: &SigningKeys,
) -> Result<PreparedRequest, IngestError> {
    let BufferedRequest { head, body, .. } = request;
    let verify_and_split = || {
        let now = Timestamp::now();
        let query = head.uri.query().unwrap_or_default();
        let received = source_with_routes.source.receive_request(
            &source::Request { method: &head.method, query, headers: &head.headers, body },
            keys,
            now,
        )?;
        let events = received.events.into_iter().map(|event| {
            PreparedEvent::new(source_with_routes.clone(), event, now.as_millisecond(), None)
        });
        Ok(PreparedRequest {
            events: events.collect(),
            response: received.response,
            refresh_keys: received.refresh_keys,
        })
    };
    if body.len() > INLINE_BYTES_MAX {
        tokio::task::block_in_place(verify_and_split)
    } else {
        verify_and_split()
    }
}

/// The sender gets only the stable `reason`. The detailed cause is for the operator.
fn build_text_response(status: StatusCode, reason: &'static str) -> Response<Bytes> {
    let mut response = Response::new(Bytes::from_static(reason.as_bytes()));
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain"));
    if status == StatusCode::SERVICE_UNAVAILABLE {
        response.headers_mut().insert(header::RETRY_AFTER, HeaderValue::from_static("5"));
    }
    response
}
