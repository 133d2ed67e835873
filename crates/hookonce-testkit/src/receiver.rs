//! A mock application endpoint that records its requests.

use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex};

use axum::body::Bytes;
use axum::extract::DefaultBodyLimit;
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use tokio::net::TcpListener;
use tokio::task::JoinSet;

/// It stops when it is dropped.
pub struct MockReceiver {
    pub url: String,
    received: Arc<Mutex<Vec<ReceivedRequest>>>,
    _server: JoinSet<()>,
}

#[derive(Clone, Debug)]
pub struct ReceivedRequest {
    pub path: String,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl MockReceiver {
    /// Responds with 200 to every request.
    pub async fn start_server() -> MockReceiver {
        MockReceiver::with_handler(async |_, _| StatusCode::OK).await
    }

    /// Responds to the first request with the output of `first`, and to the others with 200.
    pub async fn with_first_response(
        first: impl Future<Output = StatusCode> + Send + 'static,
    ) -> MockReceiver {
        let first = Arc::new(Mutex::new(Some(first)));
        MockReceiver::with_handler(move |_, index| {
            let first = (index == 0).then(|| first.lock().unwrap().take().unwrap());
            async move {
                match first {
                    Some(first) => first.await,
                    None => StatusCode::OK,
                }
            }
        })
        .await
    }

    /// `respond` is called with each request, once it is recorded, and its zero-based index.
    pub async fn with_handler<F>(
        respond: impl Fn(ReceivedRequest, usize) -> F + Clone + Send + Sync + 'static,
    ) -> MockReceiver
    where
        F: Future<Output: IntoResponse> + Send,
    {
        let received = Arc::new(Mutex::new(Vec::new()));
        let request_log = received.clone();
        let handler = move |uri: Uri, headers, body| async move {
            let request = ReceivedRequest { path: uri.to_string(), headers, body };
            let index = {
                let mut request_log = request_log.lock().unwrap();
                request_log.push(request.clone());
                request_log.len() - 1
            };
            let response: Response = respond(request, index).await.into_response();
            response
        };
        let app = axum::Router::new().fallback(handler).layer(DefaultBodyLimit::disable());
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let mut server = JoinSet::new();
        server.spawn(async { axum::serve(listener, app).await.unwrap() });
        MockReceiver { url, received, _server: server }
    }

    pub fn list_requests(&self) -> Vec<ReceivedRequest> {
        self.received.lock().unwrap().clone()
    }

    pub fn get_request_count(&self) -> usize {
        self.received.lock().unwrap().len()
    }

    /// One header of each request so far.
    pub fn list_header_values(&self, name: &str) -> Vec<String> {
        self.list_requests().iter().map(|request| request.get_header(name).to_owned()).collect()
    }

    /// Waits for at least `count` requests, and returns all.
    pub async fn wait_for_requests(&self, count: usize) -> Vec<ReceivedRequest> {
        crate::wait_until(&format!("{count} requests arrive"), async || {
            self.get_request_count() >= count
        })
        .await;
        self.list_requests()
    }
}

impl ReceivedRequest {
    /// Empty if it is absent.
    pub fn get_header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }

    pub fn parse_json(&self) -> serde_json::Value {
        serde_json::from_slice(&self.body).unwrap()
    }
}
