//! Serves HTTP on a socket, with limits on the resources that clients can use.

use std::cmp::Reverse;
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use hyper::body::{Body, Incoming};
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper::{Request, Response};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use tokio::net::TcpListener;
use tokio::task::AbortHandle;
use tokio::time::timeout;
use tokio_util::either::Either;
use tokio_util::sync::CancellationToken;

use crate::tls::ReloadableAcceptor;

const CONNECTIONS_MAX: usize = 4096;
/// A request's head must arrive within this time, which also closes idle connections. Load balancers keep
/// theirs for 60 s, and respond with 502 to a request that races with our close.
const HEAD_TIMEOUT: Duration = Duration::from_secs(75);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// The buffer size of each connection, which is also the limit on a request's head.
const BUFFER_BYTES_MAX: usize = 16 << 10;
/// The shutdown timeout for in-flight requests.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Listener {
    pub socket: TcpListener,
    pub tls: Option<ReloadableAcceptor>,
}

/// Returns once `stop` is cancelled and the in-flight requests have their responses.
pub async fn serve_http<S, B>(listener: Listener, service: S, stop: CancellationToken)
where
    S: Service<Request<Incoming>, Response = Response<B>, Error = Infallible, Future: Send>
        + Clone
        + Send
        + Sync
        + 'static,
    B: Body<Data: Send, Error: std::error::Error + Send + Sync> + Send + 'static,
{
    let mut http = http1::Builder::new();
    // With half-close, a sender that disconnects does not cancel its request, so the event is counted.
    http.timer(TokioTimer::new())
        .header_read_timeout(HEAD_TIMEOUT)
        .max_buf_size(BUFFER_BYTES_MAX)
        .writev(false)
        .half_close(true);
    let graceful = GracefulShutdown::new();
    let mut connections = ConnectionRegistry::default();
    while let Some(accepted) = stop.run_until_cancelled(listener.socket.accept()).await {
        let Ok((stream, _)) = accepted.inspect_err(|error| {
            tracing::warn!(%error, "cannot accept a connection; check the limit on open files")
        }) else {
            connections.evict_idle_connections();
            tokio::time::sleep(Duration::from_millis(200)).await;
            continue;
        };
        let _ = stream.set_nodelay(true);
        let handshake = listener.tls.as_ref().map(ReloadableAcceptor::get_acceptor);
        let http = http.clone();
        let service = service.clone();
        let watcher = graceful.watcher();
        connections.spawn_connection(|activity| async move {
            let stream = match handshake {
                None => Either::Left(stream),
                // Boxed, so that plain connections do not carry a TLS session's size.
                Some(tls) => match timeout(HANDSHAKE_TIMEOUT, Box::pin(tls.accept(stream))).await {
                    Ok(Ok(secure)) => Either::Right(Box::new(secure)),
                    _ => return,
                },
            };
            let service = service_fn(|request| {
                activity.record_activity();
                service.call(request)
            });
            let _ = watcher.watch(http.serve_connection(TokioIo::new(stream), service)).await;
        });
    }
    drop(listener);
    let _ = timeout(DRAIN_TIMEOUT, graceful.shutdown()).await;
}

/// The open connections. At `CONNECTIONS_MAX`, those that have gone longest without a new request are
/// closed, so that stalled clients cannot block a sender.
#[derive(Default)]
struct ConnectionRegistry {
    connections: Vec<(ConnectionActivity, AbortHandle)>,
    /// Counts connections and requests, and serves as their clock.
    logical_clock: Arc<AtomicU64>,
}

/// When one connection was opened, or last began a request.
#[derive(Clone)]
struct ConnectionActivity {
    last_tick: Arc<AtomicU64>,
    logical_clock: Arc<AtomicU64>,
}

impl ConnectionActivity {
    fn record_activity(&self) {
        self.last_tick.store(self.logical_clock.fetch_add(1, Relaxed), Relaxed);
    }
}

impl ConnectionRegistry {
    fn spawn_connection<F: Future<Output = ()> + Send + 'static>(
        &mut self,
        serve: impl FnOnce(ConnectionActivity) -> F,
    ) {
        if self.connections.len() >= CONNECTIONS_MAX {
            self.evict_idle_connections();
        } else if self.connections.len() == self.connections.capacity() {
            self.connections.retain(|(_, task)| !task.is_finished());
        }
        let activity = ConnectionActivity {
            last_tick: Arc::default(),
            logical_clock: self.logical_clock.clone(),
        };
        activity.record_activity();
        self.connections.push((activity.clone(), tokio::spawn(serve(activity)).abort_handle()));
    }

    /// Frees an eighth of the entries, to amortize the sort over many connections.
    fn evict_idle_connections(&mut self) {
        let retained_count = self.connections.len() - self.connections.len() / 8;
        self.connections.retain(|(_, task)| !task.is_finished());
        self.connections
            .sort_by_cached_key(|(activity, _)| Reverse(activity.last_tick.load(Relaxed)));
        self.connections
            .drain(retained_count.min(self.connections.len())..)
            .for_each(|(_, task)| task.abort());
    }
}
