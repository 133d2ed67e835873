//! Hookonce's ingest, dispatch, destinations and outbound calls.

pub mod bad_tokens;
pub mod destinations;
pub mod dispatch;
pub mod health;
pub mod http_client;
mod ingest;
mod listener;
pub mod maintenance;
pub mod metrics;
pub mod paygate;
pub mod pull;
pub mod tls;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::Context;
use health::DestinationHealth;
use hookonce_core::settings::Settings;
use hookonce_store::{Store, StoreError, create_system_clock};
use ingest::rejection_log::RejectionLog;
pub use listener::{Listener, serve_http};
use metrics::Metrics;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

/// The interval at which a cluster node reports that it is alive and checks that its settings are
/// current.
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(2);
/// The shutdown timeout for in-flight attempts. Unfinished ones are retried after the next start.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(20);
/// How long a start or a reload waits for its `sql` destinations to be verified. Verification then
/// continues in the background.
const VERIFICATION_WAIT_MAX: Duration = Duration::from_secs(2);

/// A running gateway, without its listeners.
pub struct Engine {
    pub store: Store,
    pub metrics: Metrics,
    pub health: DestinationHealth,
    pub rejections: RejectionLog,
    bad_tokens: bad_tokens::BadTokenThrottle,
    verifications: ingest::verification_results::VerificationBuffer,
    /// For calls to senders and destinations: no redirects, no proxy.
    client: reqwest::Client,
    signing_keys: ingest::signing_keys::SigningKeyCaches,
    admission_control: ingest::AdmissionControl,
    history: maintenance::sample_history::SampleHistory,
    retention_clock: hookonce_store::RetentionClock,
    /// Whether the store has accepted this node's settings.
    has_applied_settings: AtomicBool,
    /// Why the last reload was rejected, if it was.
    reload_error: Mutex<Option<String>>,
    /// Why this node of a cluster accepts no events, if it does not.
    unready_cause: Mutex<Option<String>>,
    /// Cancelled when the gateway starts to stop.
    pub stopping: CancellationToken,
    /// The tasks that belong to the active settings.
    workers: tokio::sync::Mutex<WorkerGroup>,
}

#[derive(Default)]
struct WorkerGroup {
    tasks: TaskTracker,
    cancellation: CancellationToken,
}

impl Engine {
    /// Opens the store and starts delivering.
    pub async fn start_gateway(settings: Settings) -> anyhow::Result<Arc<Engine>> {
        let settings = Arc::new(settings);
        let store = Store::open_store(settings.clone(), create_system_clock()).await?;
        let engine = Arc::new(Engine {
            retention_clock: hookonce_store::RetentionClock::new(&store).await,
            store,
            metrics: Metrics::default(),
            health: DestinationHealth::default(),
            rejections: RejectionLog::default(),
            bad_tokens: Default::default(),
            verifications: Default::default(),
            client: build_http_client().context("cannot set up the HTTP client")?,
            signing_keys: ingest::signing_keys::SigningKeyCaches::default(),
            admission_control: ingest::AdmissionControl::new(settings.server.body_bytes_max),
            history: Default::default(),
            has_applied_settings: AtomicBool::new(false),
            reload_error: Mutex::default(),
            unready_cause: Mutex::default(),
            stopping: CancellationToken::new(),
            workers: Default::default(),
        });
        if let Err(error) = engine.start_delivery(settings).await {
            engine.store.close_store().await;
            return Err(error);
        }
        Ok(engine)
    }

    pub fn settings(&self) -> Arc<Settings> {
        self.store.get_settings()
    }

    /// Applies `settings` without dropping a request. On an error the previous settings stay active.
    /// Returns one line for each change.
    pub async fn reload_settings(
        self: &Arc<Self>,
        settings: Settings,
    ) -> anyhow::Result<Vec<String>> {
        let mut workers = self.workers.lock().await;
        let settings = Arc::new(settings);
        let dispatchers = self.build_dispatchers(&settings)?;
        let mut changes = settings.list_changes_since(&self.settings());
        changes.extend(self.apply_settings(settings).await?);
        verify_links(&dispatchers).await;
        // The new workers start immediately, since leases keep them from sending what the old ones hold.
        let old_workers = std::mem::take(&mut *workers);
        self.spawn_workers(&workers, dispatchers);
        old_workers.stop_workers().await;
        Ok(changes)
    }

    /// `status` shows the cause until a reload succeeds.
    pub fn set_reload_error(&self, cause: Option<String>) {
        *self.reload_error.lock() = cause;
    }

    /// Returns the notes of the plan.
    async fn apply_settings(&self, settings: Arc<Settings>) -> Result<Vec<String>, StoreError> {
        let notes = self.store.apply_settings(settings).await?;
        self.has_applied_settings.store(true, Ordering::Relaxed);
        *self.unready_cause.lock() = None;
        notes.iter().for_each(|note| tracing::warn!(note, "the settings have changed"));
        Ok(notes)
    }

    /// Succeeds if an event could be stored now.
    pub async fn check_readiness(&self) -> Result<(), StoreError> {
        let probe = tokio::time::timeout(Duration::from_secs(5), self.store.probe_write());
        probe.await.unwrap_or_else(|_| Err(StoreError::Unavailable("it does not answer".into())))
    }

    /// Finishes the in-flight attempts, records them and closes the store.
    pub async fn shut_down(&self) {
        self.stopping.cancel();
        std::mem::take(&mut *self.workers.lock().await).stop_workers().await;
        if tokio::time::timeout(Duration::from_secs(5), self.store.close_store()).await.is_err() {
            tracing::warn!(
                "the store did not close in time; nothing that was acknowledged is lost"
            );
        }
    }

    async fn start_delivery(self: &Arc<Self>, settings: Arc<Settings>) -> anyhow::Result<()> {
        let dispatchers = self.build_dispatchers(&settings)?;
        match self.apply_settings(settings).await {
            Ok(_) | Err(StoreError::Outdated) => {}
            Err(error) => return Err(error.into()),
        }
        if !self.store.is_shared() {
            self.store.expire_orphaned_leases().await?;
        }
        verify_links(&dispatchers).await;
        self.spawn_workers(&*self.workers.lock().await, dispatchers);
        Ok(())
    }

    fn build_dispatchers(
        &self,
        settings: &Arc<Settings>,
    ) -> anyhow::Result<Vec<dispatch::Dispatcher>> {
        let mut dispatchers = Vec::new();
        for destination in settings.destinations.values() {
            let transport = destinations::build_transport(self, settings, destination);
            if let Some(transport) =
                transport.with_context(|| format!("destination `{}`", destination.name))?
            {
                dispatchers.push(dispatch::Dispatcher::new(
                    self.store.clone(),
                    destination.clone(),
                    transport,
                    self.metrics.clone(),
                    self.health.clone(),
                ));
            }
        }
        Ok(dispatchers)
    }

    fn spawn_workers(
        self: &Arc<Self>,
        workers: &WorkerGroup,
        dispatchers: Vec<dispatch::Dispatcher>,
    ) {
        let settings = self.settings();
        self.health.reset_statuses();
        self.metrics.initialize_series(&settings);
        for dispatcher in dispatchers {
            let transport = dispatcher.transport().clone();
            workers.spawn_cancellable(async move { transport.run_link_verification_loop().await });
            workers.tasks.spawn(dispatcher.run_until_cancelled(workers.cancellation.clone()));
        }
        for list in settings
            .sources
            .values()
            .filter_map(|source_with_routes| source_with_routes.source.key_list())
        {
            workers.spawn_cancellable(self.clone().run_key_prefetch_loop(list.clone()));
        }
        workers.spawn_cancellable(self.clone().run_sampling_loop());
        workers.spawn_cancellable(self.clone().run_pruning_loop());
        if settings.alerts.is_some() {
            workers.spawn_cancellable(self.clone().run_alert_loop());
        }
        self.spawn_paygate_workers(workers);
        if self.store.is_shared() {
            workers.spawn_cancellable(self.clone().run_heartbeat_loop());
        }
    }

    /// A node that started with outdated settings applies them once no other node runs the newer ones,
    /// which is how a change is rolled back. A node that was already running never does.
    async fn run_heartbeat_loop(self: Arc<Self>) {
        loop {
            let result = if self.has_applied_settings.load(Ordering::Relaxed) {
                self.store.probe_write().await
            } else {
                self.apply_settings(self.settings()).await.map(drop)
            };
            let error = result
                .err()
                .filter(|error| matches!(error, StoreError::Outdated | StoreError::Rejected(_)));
            let cause = error.as_ref().map(ToString::to_string);
            let previous_cause = std::mem::replace(&mut *self.unready_cause.lock(), cause);
            if let (None, Some(error)) = (previous_cause, error) {
                tracing::error!(%error, "this node is unready");
            }
            tokio::time::sleep(HEARTBEAT_INTERVAL).await;
        }
    }
}

impl WorkerGroup {
    /// Runs a task that can be dropped at any await.
    fn spawn_cancellable(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn(self.cancellation.clone().run_until_cancelled_owned(task));
    }

    async fn stop_workers(self) {
        self.cancellation.cancel();
        self.tasks.close();
        if tokio::time::timeout(DRAIN_TIMEOUT, self.tasks.wait()).await.is_err() {
            tracing::warn!("some attempts did not end in time; their deliveries stay pending");
        }
    }
}

async fn verify_links(dispatchers: &[dispatch::Dispatcher]) {
    let verifications = dispatchers.iter().map(|dispatcher| dispatcher.transport().verify_link());
    let all_verifications = futures_util::future::join_all(verifications);
    let _ = tokio::time::timeout(VERIFICATION_WAIT_MAX, all_verifications).await;
}

/// A client that follows no redirect and uses no proxy.
pub fn build_http_client() -> reqwest::Result<reqwest::Client> {
    reqwest::Client::builder()
        .redirect(reqwest::redirect::Policy::none())
        .no_proxy()
        // It would copy each request, for a kind of retry that HTTP/1 never makes.
        .retry(reqwest::retry::never().max_retries_per_request(0))
        .user_agent(concat!("hookonce/", env!("CARGO_PKG_VERSION")))
        // Otherwise a host that drops packets uses up the request timeout, and the outcome counts as
        // unknown.
        .connect_timeout(Duration::from_secs(5))
        // Node.js closes an idle connection after 5 s, and a request that races with the close is lost.
        .pool_idle_timeout(Duration::from_secs(4))
        .build()
}
