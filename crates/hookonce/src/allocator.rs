//! The global allocator.

use std::time::Duration;

/// Requests are allocated on one thread and freed on another, which is slow in the system allocator.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const MEMORY_RELEASE_INTERVAL: Duration = Duration::from_secs(5);

/// mimalloc releases freed memory only while it is being called, so an idle gateway would otherwise retain
/// the memory of its last burst.
pub async fn run_memory_release_loop() {
    loop {
        tokio::time::sleep(MEMORY_RELEASE_INTERVAL).await;
        mimalloc::collect(true);
    }
}
