//! Hookonce's embedded and PostgreSQL stores.
//!
//! Each public method of [`Store`] is atomic, and is written once in SQL that both databases accept. A
//! [`Backend`] supplies only what differs between them. Writes are serialized: by one thread in the
//! embedded store, by one lock across a cluster.

mod backend;
mod contacts;
mod counters;
mod deliveries;
mod events;
mod maintenance;
mod metadata;
mod operator;
mod outbound;
mod queries;
mod receipts;
mod schema;
mod settings_change;
mod writer;

use std::sync::{Arc, OnceLock, mpsc};
use std::time::UNIX_EPOCH;

use arc_swap::ArcSwap;
use backend::sql::{Backend, Reader, Sql};
pub use counters::StoredCounters;
pub use deliveries::leases::{
    ClaimedDelivery, LEASE_DURATION, Lease, SettleAndClaimRequest, SettleAndClaimResponse,
    Settlement,
};
pub use events::ingest::IngestedEvent;
pub use events::quarantine::QuarantineUsage;
pub use events::signature_failures::VerificationResults;
pub use events::{EventRecord, StoredEvent};
use hookonce_core::settings::{Settings, StoreLocation};
pub use maintenance::backup::{RestoreReport, create_backup, restore_backup};
pub use maintenance::copy::copy_store;
pub use maintenance::erasure::{ErasedCalls, SEARCHABLE_KEY_BYTES_MIN};
pub use maintenance::import::ImportedEffect;
pub use maintenance::retention::PruneStep;
pub use maintenance::retention_clock::{RetentionClock, RetentionTime};
pub use metadata::MetadataEntry;
pub use operator::ActionReport;
pub use operator::audit::AuditEntry;
pub use outbound::calls::{
    BeginCallResult, CALL_LEASE_DURATION, Call, CallAttemptResult, CallState, NewCall,
};
pub use outbound::open_orders::OrderToPoll;
pub use outbound::unconfirmed_orders::UnconfirmedOrder;
use parking_lot::Mutex;
pub use queries::listing::{DeliveryFilter, EventFilter, ListRange, Page};
pub use queries::reconciliation::RecordedEffect;
pub use queries::search::{ObjectMatch, SearchMatches};
pub use receipts::{
    LinkVerification, ReceiptError, RecoveryReport, RepairReport, UnrebuildableEffect,
    open_database,
};
pub use schema::FORMAT_VERSION;
pub use settings_change::preview_settings;
use tokio::sync::{Notify, Semaphore, oneshot};
use writer::transaction::Txn;
use writer::{Job, Task, Writer};

/// The maximum number of concurrent reads. Further reads wait.
const READERS_MAX: usize = 4;

pub type Result<T, E = StoreError> = std::result::Result<T, E>;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum StoreError {
    /// The transaction may or may not have been committed.
    #[error("the store is unavailable: {0}")]
    Unavailable(String),
    #[error(
        "another node has started with other sources or routes; give this node the same settings"
    )]
    Outdated,
    #[error("{0}")]
    NotFound(String),
    /// Nothing was changed. The text has the cause and the remedy.
    #[error("{0}")]
    Rejected(String),
}

/// A notification that a task can wait for. It is only a hint: other nodes' writes are found by polling.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Topic {
    /// A destination has something new to deliver.
    Destination(String),
    /// An event waits for its order to be confirmed.
    Orders,
}

/// Returns Unix milliseconds. PostgreSQL uses the database's clock instead.
pub type Clock = Arc<dyn Fn() -> i64 + Send + Sync>;

pub fn create_system_clock() -> Clock {
    Arc::new(|| UNIX_EPOCH.elapsed().map_or(0, |since| since.as_millis() as i64))
}

/// The second field is the actor that the audit log records for actions through this handle.
#[derive(Clone)]
pub struct Store(Arc<StoreHandle>, &'static str);

struct StoreHandle {
    job_sender: mpsc::Sender<Job>,
    shared: Arc<SharedStoreState>,
    location: StoreLocation,
    idle_readers: Arc<Mutex<Vec<Box<dyn Reader>>>>,
    reader_semaphore: Arc<Semaphore>,
}

/// The state that the writer thread shares with the handles.
struct SharedStoreState {
    /// The current settings and their fingerprint.
    settings: ArcSwap<(Arc<Settings>, Arc<str>)>,
    topics: Mutex<foldhash::HashMap<Topic, Arc<Notify>>>,
    /// The embedded store's state entries that are not yet merged into the table `memory`.
    state_log: OnceLock<backend::sqlite::SharedStateLog>,
}

impl Store {
    /// Opens or creates the store that `settings` name, and migrates it. Events are accepted only after
    /// [`apply_settings`](Self::apply_settings).
    pub async fn open_store(settings: Arc<Settings>, clock: Clock) -> Result<Store> {
        Store::open_at_location(settings.store.clone(), settings, clock).await
    }

    async fn open_at_location(
        location: StoreLocation,
        settings: Arc<Settings>,
        clock: Clock,
    ) -> Result<Store> {
        let shared = Arc::new(SharedStoreState::new(settings.clone()));
        let jobs = writer::spawn_writer(location.clone(), clock, shared.clone()).await?;
        let reader_semaphore = Arc::new(Semaphore::new(READERS_MAX));
        let handle = StoreHandle {
            job_sender: jobs,
            shared,
            location,
            idle_readers: Arc::default(),
            reader_semaphore,
        };
        let store = Store(Arc::new(handle), "api");
        settings
            .bind_history(store.run_read(settings_change::load_history).await?.unwrap_or_default());
        Ok(store)
    }

    /// Completes the queued writes and closes the store.
    pub async fn close_store(&self) {
        let _no_reads = self.0.reader_semaphore.acquire_many(READERS_MAX as u32).await;
        self.0.reader_semaphore.close();
        self.0.idle_readers.lock().clear();
        let _ = self.submit_job(Job::Close).await;
    }

    pub fn get_settings(&self) -> Arc<Settings> {
        self.0.shared.get_settings().0
    }

    /// Whether other nodes may be writing too.
    pub fn is_shared(&self) -> bool {
        matches!(self.0.location, StoreLocation::Postgres(_))
    }

    pub fn watch_topic(&self, topic: Topic) -> Arc<Notify> {
        self.0.shared.topics.lock().entry(topic).or_default().clone()
    }

    /// The writer runs `job` even if the caller is cancelled, so no job is left incomplete.
    async fn submit_job<T>(
        &self,
        job: impl FnOnce(oneshot::Sender<Result<T>>) -> Job,
    ) -> Result<T> {
        let (reply, reply_receiver) = oneshot::channel();
        self.0.job_sender.send(job(reply)).map_err(|_| build_closed_error())?;
        reply_receiver.await.map_err(|_| build_closed_error())?
    }

    /// Runs `operation` in its own transaction. It blocks ingest, so it must take only milliseconds.
    async fn run_write<T: Send + 'static>(
        &self,
        operation: impl FnOnce(&mut Txn) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.with_writer(|writer| writer.run_transaction(operation)).await
    }

    /// Runs a small, frequent `operation` that shares its transaction and fsync with other queued ones.
    async fn run_batched_write<T: Send + 'static>(
        &self,
        operation: impl Fn(&mut Txn) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.submit_job(|reply| Job::Task(Task::Batched(Box::new((operation, None, reply))))).await
    }

    async fn with_writer<T: Send + 'static>(
        &self,
        operation: impl FnOnce(&mut Writer) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let task = |reply: writer::batch::ReplySender<T>| {
            Task::Standalone(Box::new(|writer| drop(reply.send(operation(writer)))))
        };
        self.submit_job(|reply| Job::Task(task(reply))).await
    }

    /// Runs `operation` on one snapshot, concurrently with the writer. It must be short, since an open
    /// snapshot prevents reuse of the WAL.
    async fn run_read<T: Send + 'static>(
        &self,
        operation: impl FnOnce(&mut dyn Sql) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let permit = self
            .0
            .reader_semaphore
            .clone()
            .acquire_owned()
            .await
            .map_err(|_| build_closed_error())?;
        let readers = self.0.idle_readers.clone();
        let location = self.0.location.clone();
        let task = tokio::task::spawn_blocking(move || {
            let _permit = permit;
            // An idle connection may have been closed, so only a new connection's error is returned.
            let idle = readers
                .lock()
                .pop()
                .and_then(|mut reader| reader.begin_snapshot().is_ok().then_some(reader));
            let mut reader = idle.map_or_else(|| open_reader(&location), Ok)?;
            let result = operation(&mut *reader);
            if reader.end_snapshot().is_ok() {
                readers.lock().push(reader);
            }
            result
        });
        task.await.map_err(|_| build_closed_error())?
    }
}

impl SharedStoreState {
    fn new(settings: Arc<Settings>) -> SharedStoreState {
        let fingerprint = settings.compute_fingerprint().into();
        let settings = ArcSwap::from_pointee((settings, fingerprint));
        SharedStoreState { settings, topics: Mutex::default(), state_log: OnceLock::new() }
    }

    fn get_settings(&self) -> (Arc<Settings>, Arc<str>) {
        self.settings.load().as_ref().clone()
    }
}

fn open_backend(
    location: &StoreLocation,
    clock: Clock,
    shared: &SharedStoreState,
) -> Result<Box<dyn Backend>> {
    Ok(match location {
        StoreLocation::Directory(directory) => {
            let embedded = backend::sqlite::SqliteBackend::open_backend(directory, clock)?;
            shared.state_log.get_or_init(|| embedded.log.clone());
            Box::new(embedded)
        }
        StoreLocation::Postgres(url) => {
            Box::new(backend::postgres::PostgresBackend::open_backend(url)?)
        }
    })
}

fn open_reader(location: &StoreLocation) -> Result<Box<dyn Reader>> {
    let mut reader: Box<dyn Reader> = match location {
        StoreLocation::Directory(directory) => Box::new(backend::sqlite::open_reader(directory)?),
        StoreLocation::Postgres(url) => {
            Box::new(backend::postgres::Connection::open_connection(url)?)
        }
    };
    reader.begin_snapshot()?;
    Ok(reader)
}

fn build_closed_error() -> StoreError {
    StoreError::Unavailable("it is closed".into())
}

fn build_corruption_error(subject: &str) -> StoreError {
    StoreError::Unavailable(format!("{subject} is damaged; restore a backup"))
}
