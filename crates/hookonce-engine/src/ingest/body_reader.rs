//! Reads a request's body, within bounds on time and memory.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::Request;
use http::request::Parts;
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

/// A body up to this size is always read. Larger ones share a budget, so they cannot starve small ones.
const SMALL_BYTES_MAX: usize = 32 << 10;
const LARGE_BYTES_MIN: usize = 20 << 20;
/// The declared length is allocated once 1 / `PREALLOCATION_DIVISOR` of it has arrived.
const PREALLOCATION_DIVISOR: usize = 8;
const BODY_TIMEOUT: Duration = Duration::from_secs(30);
const DISCARD_TIMEOUT: Duration = Duration::from_millis(500);

pub struct BodyReader {
    large_bytes: Arc<Semaphore>,
}

pub struct BufferedRequest {
    pub head: Parts,
    pub body: Bytes,
    _memory_permit: Option<OwnedSemaphorePermit>,
}

#[derive(Debug, thiserror::Error)]
pub enum BodyReadError {
    #[error("the body is larger than `body_bytes_max`, {0} bytes")]
    TooLarge(usize),
    #[error("the body did not arrive whole and in time")]
    Incomplete,
    #[error("more large bodies are arriving than memory allows")]
    MemoryExhausted,
}

impl BodyReader {
    pub fn new(body_bytes_max: usize) -> BodyReader {
        BodyReader {
            large_bytes: Arc::new(Semaphore::new(LARGE_BYTES_MIN.max(2 * body_bytes_max))),
        }
    }

    pub async fn read_request(
        &self,
        request: Request<Incoming>,
        bytes_max: usize,
    ) -> Result<BufferedRequest, BodyReadError> {
        let (head, mut incoming) = request.into_parts();
        let result = timeout(BODY_TIMEOUT, self.collect_body(&mut incoming, bytes_max)).await;
        match result.map_err(|_| BodyReadError::Incomplete)? {
            Ok((body, permit)) => Ok(BufferedRequest { head, body, _memory_permit: permit }),
            Err(error) => {
                discard_body(incoming, 2 * bytes_max).await;
                Err(error)
            }
        }
    }

    /// Permits are acquired as bytes arrive, so a client that declares a large body and stalls holds
    /// none.
    async fn collect_body(
        &self,
        incoming: &mut Incoming,
        bytes_max: usize,
    ) -> Result<(Bytes, Option<OwnedSemaphorePermit>), BodyReadError> {
        let declared_length = incoming.size_hint().lower() as usize;
        if declared_length > bytes_max {
            return Err(BodyReadError::TooLarge(bytes_max));
        }
        let mut body = Vec::new();
        let mut permit = None::<OwnedSemaphorePermit>;
        while let Some(frame) = incoming.frame().await {
            let Ok(data) = frame.map_err(|_| BodyReadError::Incomplete)?.into_data() else {
                continue;
            };
            let length = body.len() + data.len();
            if length > bytes_max {
                return Err(BodyReadError::TooLarge(bytes_max));
            }
            if body.is_empty() && length <= SMALL_BYTES_MAX && incoming.is_end_stream() {
                return Ok((data, None));
            }
            if length.max(declared_length) > SMALL_BYTES_MAX {
                let held = permit.as_ref().map_or(0, OwnedSemaphorePermit::num_permits);
                if declared_length > held + self.large_bytes.available_permits() {
                    return Err(BodyReadError::MemoryExhausted);
                }
                let new_permit =
                    self.large_bytes.clone().try_acquire_many_owned((length - held) as u32);
                let mut new_permit = new_permit.map_err(|_| BodyReadError::MemoryExhausted)?;
                permit.take().into_iter().for_each(|held| new_permit.merge(held));
                permit = Some(new_permit);
            }
            if length >= declared_length / PREALLOCATION_DIVISOR {
                // Growing the buffer incrementally would leave a discarded allocation of each size.
                body.reserve_exact(declared_length.saturating_sub(body.len()));
            }
            body.extend_from_slice(&data);
        }
        Ok((body.into(), permit))
    }
}

/// Closing while the client is still writing resets the connection before it reads the response.
async fn discard_body(mut body: Incoming, bytes_max: usize) {
    let mut remaining_bytes = bytes_max;
    let drain = async {
        while remaining_bytes > 0
            && let Some(Ok(frame)) = body.frame().await
        {
            remaining_bytes =
                remaining_bytes.saturating_sub(frame.data_ref().map_or(0, Bytes::len));
        }
    };
    let _ = timeout(DISCARD_TIMEOUT, drain).await;
}
