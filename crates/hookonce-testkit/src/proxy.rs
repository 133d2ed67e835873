//! A TCP proxy between Hookonce and a database server, which closes the connection at a COMMIT.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

#[derive(Clone, Copy, PartialEq)]
pub enum LostMessage {
    Request,
    Response,
}

/// Returns the URL of a proxy that interrupts commits until `remaining_faults` reaches 0.
pub async fn start_proxy(
    url: &str,
    lost_message: LostMessage,
    remaining_faults: Arc<AtomicUsize>,
) -> String {
    let server = url.split(['@', '/']).nth(3).unwrap().to_owned();
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = url.replace(&server, &listener.local_addr().unwrap().to_string());
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(proxy_connection(
                client,
                TcpStream::connect(&server).await.unwrap(),
                lost_message,
                remaining_faults.clone(),
            ));
        }
    });
    url
}

async fn proxy_connection(
    mut client: TcpStream,
    mut server: TcpStream,
    lost_message: LostMessage,
    remaining_faults: Arc<AtomicUsize>,
) -> Option<()> {
    let mut request = vec![0; 65536];
    let mut response = vec![0; 65536];
    loop {
        tokio::select! {
            length = server.read(&mut response) => {
                client.write_all(&response[..length.ok().filter(|&length| length > 0)?]).await.ok()?;
            }
            length = client.read(&mut request) => {
                let request = &request[..length.ok().filter(|&length| length > 0)?];
                let is_interrupted = request.windows(6).any(|window| window == b"COMMIT")
                    && remaining_faults.try_update(Ordering::SeqCst, Ordering::SeqCst, |count| count.checked_sub(1)).is_ok();
                if is_interrupted && lost_message == LostMessage::Request {
                    return None;
                }
                server.write_all(request).await.ok()?;
                if is_interrupted {
                    return server.read(&mut response).await.ok().map(drop);
                }
            }
        }
    }
}
