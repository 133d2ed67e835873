//! The HTTP client interface for Meta and the payment gateway, which the simulator also implements.

use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use hookonce_core::delivery::{Attempt, AttemptOutcome};
use http::{Request, Response};

const RESPONSE_BYTES_MAX: usize = 8 << 20;

pub type HttpResult = Result<Response<Bytes>, TransportError>;

pub trait HttpClient: Send + Sync {
    /// Sends `request` once. A truncated response counts as lost, whatever its status.
    fn send_request(&self, request: Request<Bytes>) -> BoxFuture<'_, HttpResult>;
}

#[derive(Debug)]
pub struct TransportError {
    pub detail: String,
    pub may_have_arrived: bool,
}

impl dyn HttpClient {
    pub(crate) async fn send_with_timeout(
        &self,
        request: http::Result<Request<Bytes>>,
        timeout: Duration,
    ) -> HttpResult {
        let request = request.map_err(|error| TransportError {
            detail: format!("the request cannot be written: {error}"),
            may_have_arrived: false,
        })?;
        let result = tokio::time::timeout(timeout, self.send_request(request)).await;
        result
            .unwrap_or_else(|_| Err(TransportError::with_unknown_outcome("the request timed out")))
    }
}

impl TransportError {
    pub fn with_unknown_outcome(detail: &str) -> TransportError {
        TransportError { detail: detail.into(), may_have_arrived: true }
    }

    /// Converts the error to the outcome and record of a delivery attempt.
    pub(crate) fn into_outcome(self) -> (AttemptOutcome, Attempt) {
        let TransportError { detail, may_have_arrived: unknown } = self;
        let outcome = if unknown {
            AttemptOutcome::Unavailable { retry_after: None }
        } else {
            AttemptOutcome::Unreachable
        };
        (outcome, Attempt { unknown, detail, ..Attempt::default() })
    }
}

impl From<reqwest::Error> for TransportError {
    fn from(error: reqwest::Error) -> TransportError {
        let may_have_arrived = !error.is_connect();
        let detail = format!("{:#}", anyhow::Error::new(error.without_url()));
        TransportError { detail, may_have_arrived }
    }
}

impl HttpClient for reqwest::Client {
    fn send_request(&self, request: Request<Bytes>) -> BoxFuture<'_, HttpResult> {
        async move {
            let mut response = self.execute(request.try_into()?).await?;
            let mut body = Vec::new();
            while let Some(chunk) = response.chunk().await? {
                body.extend_from_slice(&chunk);
                if body.len() > RESPONSE_BYTES_MAX {
                    return Err(TransportError::with_unknown_outcome("the answer is over 8 MiB"));
                }
            }
            Ok(Response::from(response).map(|_| body.into()))
        }
        .boxed()
    }
}
