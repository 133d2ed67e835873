//! One gateway process, advanced in steps so that the seed determines every event.
//!
//! The store's writer is a real thread. It is blocked in its clock call while the tasks are polled, so it
//! always finds the same jobs queued, and the step ends when it has run them. The store's reads also have
//! one thread, which is blocked likewise and finishes them before the writer resumes.

use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Barrier, Mutex};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use hookonce_core::settings::{Destination, Settings};
use hookonce_engine::destinations::Transport;
use hookonce_engine::dispatch::Dispatcher;
use hookonce_store::{Clock, Store};
use tokio::task::{spawn_blocking, unconstrained};

pub fn block_on<T>(run: impl Future<Output = T>) -> T {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_time().start_paused(true).max_blocking_threads(2).build();
    runtime.unwrap().block_on(async {
        // While a blocking task runs, Tokio moves its clock only when told to.
        let _running = occupy_blocking_thread();
        run.await
    })
}

/// Occupies one of the two threads for blocking tasks, until the result is dropped.
fn occupy_blocking_thread() -> impl Sized {
    let (sender, receiver) = std::sync::mpsc::channel::<()>();
    spawn_blocking(move || receiver.recv());
    sender
}

pub struct VirtualClock {
    now_ms: AtomicI64,
    /// The barrier at which the writer blocks when it next reads the clock.
    barrier: Mutex<Option<Arc<Barrier>>>,
}

impl VirtualClock {
    pub fn new() -> Arc<VirtualClock> {
        Arc::new(VirtualClock { now_ms: 1_800_000_000_000.into(), barrier: Mutex::default() })
    }

    pub fn now_ms(&self) -> i64 {
        self.now_ms.load(SeqCst)
    }

    pub async fn advance_by(&self, duration: Duration) {
        self.now_ms.fetch_add(duration.as_millis() as i64, SeqCst);
        tokio::time::advance(duration).await;
    }

    pub fn to_store_clock(self: &Arc<VirtualClock>) -> Clock {
        let time = self.clone();
        Arc::new(move || {
            let barrier = time.barrier.lock().unwrap().take();
            if let Some(barrier) = barrier {
                // The first wait signals arrival, and the second blocks until the release.
                barrier.wait();
                barrier.wait();
            }
            time.now_ms()
        })
    }
}

pub struct Node {
    pub store: Store,
    pub tasks: Vec<LocalBoxFuture<'static, ()>>,
    transports: Vec<Arc<dyn Transport>>,
    time: Arc<VirtualClock>,
}

impl Node {
    pub async fn start_node(
        settings: &Arc<Settings>,
        time: &Arc<VirtualClock>,
        transport: impl Fn(&Store, &Arc<Destination>) -> Arc<dyn Transport>,
    ) -> Node {
        let store = Store::open_store(settings.clone(), time.to_store_clock()).await.unwrap();
        store.apply_settings(settings.clone()).await.unwrap();
        store.expire_orphaned_leases().await.unwrap();
        let destinations = settings.destinations.values();
        let transports: Vec<_> =
            destinations.clone().map(|destination| transport(&store, destination)).collect();
        let tasks = destinations.zip(transports.clone()).map(|(destination, transport)| {
            let dispatcher = Dispatcher::new(
                store.clone(),
                destination.clone(),
                transport,
                Default::default(),
                Default::default(),
            );
            dispatcher.run_until_cancelled(Default::default()).boxed_local()
        });
        Node { tasks: tasks.collect(), store, transports, time: time.clone() }
    }

    /// Whether every destination with receipts has been found to agree with the store.
    pub fn is_verified(&self) -> bool {
        let mut reports = self.transports.iter().map(|transport| transport.get_link_report());
        reports.all(|report| report.is_some_and(|report| report.is_verified))
    }

    pub async fn run_step(&mut self) {
        // Verification waits for the writer, so it cannot run while the writer is blocked.
        for transport in &self.transports {
            transport.verify_link().await;
        }
        let barrier = Arc::new(Barrier::new(2));
        *self.time.barrier.lock().unwrap() = Some(barrier.clone());
        self.store.probe_write().now_or_never();
        barrier.wait();
        let reads = occupy_blocking_thread();
        self.tasks.retain_mut(|task| unconstrained(task).now_or_never().is_none());
        drop(reads);
        spawn_blocking(|| ()).await.unwrap();
        let mut final_probe = Box::pin(self.store.probe_write());
        (&mut final_probe).now_or_never();
        barrier.wait();
        final_probe.await.unwrap();
    }

    /// Drops every task at its current await: responses are not read, and attempts are not recorded.
    pub async fn simulate_crash(&mut self) {
        self.tasks.clear();
        self.store.close_store().await;
    }
}
