//! A load generator with low CPU overhead, since it shares the cores with the system under test.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::task::JoinSet;

pub const CONNECTIONS: usize = 256;

#[derive(Clone, Copy, Debug, Default)]
pub struct Measurement {
    /// How many requests got a 2xx.
    pub success_count: usize,
    pub rejected_count: usize,
    pub rate: f64,
    pub p99_ms: f64,
}

impl std::fmt::Display for Measurement {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{:.0}/s", self.rate)?;
        if self.p99_ms > 0.0 {
            write!(f, ", p99 {:.1} ms", self.p99_ms)?;
        }
        if self.rejected_count > 0 {
            write!(f, ", {} refused", self.rejected_count)
        } else {
            Ok(())
        }
    }
}

pub fn select_median(mut runs: Vec<Measurement>) -> Measurement {
    runs.sort_by(|a, b| a.rate.total_cmp(&b.rate));
    runs[runs.len() / 2]
}

pub fn calculate_p99_ms(mut latencies: Vec<Duration>) -> f64 {
    latencies.sort_unstable();
    latencies[latencies.len() * 99 / 100].as_secs_f64() * 1000.0
}

pub async fn open_connection(url: &str) -> TcpStream {
    let stream = TcpStream::connect(url.trim_start_matches("http://")).await.unwrap();
    stream.set_nodelay(true).unwrap();
    stream
}

/// Each connection sends its next request after the previous response, until `duration` has elapsed or
/// `requests` is exhausted.
pub async fn run_closed_loop(
    url: &str,
    connections: usize,
    duration: Duration,
    requests: impl Iterator<Item = Vec<u8>> + Send + 'static,
) -> Measurement {
    let requests = Arc::new(Mutex::new(requests));
    let mut tasks = JoinSet::new();
    let started = Instant::now();
    for _ in 0..connections {
        let mut stream = open_connection(url).await;
        let requests = requests.clone();
        tasks.spawn(async move {
            let mut latencies = Vec::new();
            let mut rejected_count = 0;
            let mut buffer = Vec::with_capacity(1024);
            let next_request = || requests.lock().unwrap().next();
            while started.elapsed() < duration
                && let Some(request) = next_request()
            {
                let send_time = Instant::now();
                stream.write_all(&request).await.unwrap();
                read_message(&mut stream, &mut buffer).await.expect("an answer");
                match &buffer[9..12] {
                    [b'2', ..] => latencies.push(send_time.elapsed()),
                    b"503" => rejected_count += 1,
                    _ => panic!("{}", String::from_utf8_lossy(&buffer)),
                }
            }
            (latencies, rejected_count)
        });
    }
    let (latencies, rejected_count): (Vec<_>, Vec<usize>) =
        tasks.join_all().await.into_iter().unzip();
    let seconds = started.elapsed().as_secs_f64();
    let latencies = latencies.concat();
    let count = latencies.len();
    let rejected_count = rejected_count.iter().sum();
    Measurement {
        success_count: count,
        rejected_count,
        rate: count as f64 / seconds,
        p99_ms: calculate_p99_ms(latencies),
    }
}

/// Reads one HTTP message into `buffer`, and returns the offset of its body.
pub async fn read_message(stream: &mut TcpStream, buffer: &mut Vec<u8>) -> Option<usize> {
    buffer.clear();
    loop {
        stream.read_buf(buffer).await.ok().filter(|read| *read > 0)?;
        let Some(end) = memchr::memmem::find(buffer, b"\r\n\r\n") else { continue };
        let head = std::str::from_utf8(&buffer[..end]).unwrap();
        let length = head.lines().find_map(|line| {
            let name =
                line.get(..16).filter(|name| name.eq_ignore_ascii_case("content-length: "))?;
            line[name.len()..].parse().ok()
        });
        if buffer.len() >= end + 4 + length.unwrap_or(0) {
            return Some(end + 4);
        }
    }
}
