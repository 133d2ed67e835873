//! A mock application with low CPU overhead that always responds with 200.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use tokio::io::AsyncWriteExt;
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use super::load::read_message;

pub struct HttpSink {
    pub url: String,
    request_count: Arc<AtomicUsize>,
    _server: JoinSet<()>,
}

impl HttpSink {
    /// `on_body` is called with each request body as it arrives.
    pub async fn start(
        delay: Duration,
        on_body: impl Fn(&[u8]) + Clone + Send + 'static,
    ) -> HttpSink {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let count = Arc::new(AtomicUsize::new(0));
        let mut server = JoinSet::new();
        let counter = count.clone();
        server.spawn(async move {
            while let Ok((mut stream, _)) = listener.accept().await {
                let counter = counter.clone();
                let on_body = on_body.clone();
                let mut buffer = Vec::with_capacity(4096);
                stream.set_nodelay(true).unwrap();
                tokio::spawn(async move {
                    while let Some(body_offset) = read_message(&mut stream, &mut buffer).await {
                        on_body(&buffer[body_offset..]);
                        if !delay.is_zero() {
                            tokio::time::sleep(delay).await;
                        }
                        let _ =
                            stream.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n").await;
                        counter.fetch_add(1, Relaxed);
                    }
                });
            }
        });
        HttpSink { url, request_count: count, _server: server }
    }

    /// Waits for `count` more requests, or until a minute after `started`. Returns the requests per
    /// second from `started` to the last request.
    pub async fn measure_rate(&self, started: Instant, count: usize) -> f64 {
        let mut received_count = 0;
        let mut last_arrival = Instant::now();
        while received_count < count && started.elapsed() < Duration::from_secs(60) {
            tokio::time::sleep(Duration::from_millis(2)).await;
            if self.request_count.load(Relaxed) > received_count {
                (received_count, last_arrival) = (self.request_count.load(Relaxed), Instant::now());
            }
        }
        if received_count < count {
            println!("only {received_count} of {count} arrived within a minute");
        }
        self.request_count.fetch_sub(received_count, Relaxed);
        received_count as f64 / (last_arrival - started).as_secs_f64()
    }
}
