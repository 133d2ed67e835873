//! A backup is one SQLite file with a snapshot of a store of either backend. It can be restored into either
//! backend.
//!
//! These functions block, so they must not be called on an async task.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use hookonce_core::delivery::DeliveryState;
use hookonce_core::rules::receipts::LostPeriod;
use hookonce_core::settings::{Settings, StoreLocation};

use crate::backend::sql::{Sql, values};
use crate::backend::sqlite::{Connection, DATABASE_FILE, create_store_directory};
use crate::deliveries::leases::format_pause_name;
use crate::maintenance::copy::{self, RowCallback, TABLE_NAMES_SQL};
use crate::receipts::{RecoveryReport, open_database};
use crate::schema::{self, FORMAT_VERSION};
use crate::writer::transaction::Txn;
use crate::{Clock, Result, Store, StoreError, StoredCounters, metadata, open_reader};

/// Few enough that the largest bodies fit in memory together.
const FETCH_ROW_COUNT: usize = 100;

/// Receives a table's name and the number of its rows copied so far.
type ProgressCallback<'a> = &'a dyn Fn(&str, u64);

#[derive(Debug)]
pub struct RestoreReport {
    /// The time of the last change that the backup holds.
    pub taken_ms: i64,
    /// Each destination, with its number of outstanding deliveries at that time, and how many of those were
    /// dead or in doubt.
    pub outstanding_counts: Vec<(String, i64, i64)>,
    pub recovery: RecoveryReport,
    /// The `balance` routes that have no receipts to recover from.
    pub unverified_routes: Vec<String>,
}

/// Writes `file`, which appears only once it is complete and on disk. The store may be in use.
pub fn create_backup(
    location: &StoreLocation,
    file: &Path,
    progress: ProgressCallback,
) -> Result<()> {
    let build_error = |error| build_rejection(format!("cannot write {}: {error}", file.display()));
    if file.exists() {
        return Err(build_rejection(format!("{} exists; choose another name", file.display())));
    }
    let temporary_file =
        tempfile::NamedTempFile::new_in(get_parent_directory(file)).map_err(build_error)?;
    match location {
        StoreLocation::Directory(directory) if !directory.join(DATABASE_FILE).exists() => {
            return Err(build_rejection(format!("there is no store in {}", directory.display())));
        }
        StoreLocation::Directory(directory) => {
            let mut store = Connection::open_connection(&directory.join(DATABASE_FILE))?;
            store.execute_statement(
                "VACUUM INTO ?1",
                &values![&*temporary_file.path().to_string_lossy()],
            )?;
        }
        StoreLocation::Postgres(_) => dump_tables(
            &mut *open_reader(location)?,
            &mut Connection::open_connection(temporary_file.path())?,
            progress,
        )?,
    }
    temporary_file.as_file().sync_all().map_err(build_error)?;
    temporary_file.persist_noclobber(file).map_err(|error| build_error(error.error))?;
    File::open(get_parent_directory(file))
        .and_then(|directory| directory.sync_all())
        .map_err(build_error)
}

/// Creates the store that `settings` name, which must be new, from a backup and the receipts of its `sql`
/// destinations. Every destination is paused.
pub fn restore_backup(
    settings: Arc<Settings>,
    file: &Path,
    clock: Clock,
    progress: ProgressCallback,
) -> Result<RestoreReport> {
    let build_error =
        |error| build_rejection(format!("cannot restore {}: {error}", file.display()));
    // The backup is prepared as a separate store, so that a failure leaves no partial store.
    let staging_directory = match &settings.store {
        StoreLocation::Directory(directory) => {
            if ["", "-wal"]
                .iter()
                .any(|suffix| directory.join(format!("{DATABASE_FILE}{suffix}")).exists())
            {
                return Err(build_rejection(format!(
                    "there is a store in {} already; stop the gateway and move that folder away first",
                    directory.display()
                )));
            }
            create_store_directory(directory).and_then(|()| tempfile::tempdir_in(directory))
        }
        StoreLocation::Postgres(_) => tempfile::tempdir(),
    };
    let staging_directory = staging_directory.map_err(build_error)?;
    let staged_file = staging_directory.path().join(DATABASE_FILE);
    let mut temporary_file =
        tempfile::NamedTempFile::new_in(&staging_directory).map_err(build_error)?;
    File::open(file)
        .and_then(|mut backup| std::io::copy(&mut backup, temporary_file.as_file_mut()))
        .map_err(build_error)?;
    temporary_file.persist(&staged_file).map_err(|error| build_error(error.error))?;
    if !is_valid_backup(&staged_file).unwrap_or(false) {
        return Err(build_rejection(format!(
            "{} is not a whole backup; use a file that `hookonce backup` wrote",
            file.display()
        )));
    }
    progress("receipts", 0);
    let restored = prepare_on_own_runtime(&settings, staging_directory.path(), clock)?;
    match &settings.store {
        StoreLocation::Directory(directory) => {
            std::fs::hard_link(&staged_file, directory.join(DATABASE_FILE)).map_err(build_error)?;
            let sync = |path| File::open(path)?.sync_all();
            sync(&staged_file).and_then(|()| sync(directory)).map_err(build_error)?;
        }
        StoreLocation::Postgres(url) => {
            drop(copy::copy_store(staging_directory.path(), url, progress)?)
        }
    }
    Ok(restored)
}

/// `from` is one snapshot of PostgreSQL.
fn dump_tables(from: &mut dyn Sql, to: &mut dyn Sql, progress: ProgressCallback) -> Result<()> {
    if from.query_scalar("SELECT version FROM format", &[])? != Some(FORMAT_VERSION) {
        return Err(build_rejection(
            "the store has another format; use the Hookonce that serves it".into(),
        ));
    }
    schema::validate_format(from, FORMAT_VERSION)?;
    let script = schema::build_migration(0, "sqlite");
    to.execute_script(&format!(
        "PRAGMA journal_mode = OFF; BEGIN; {script} DELETE FROM facts; PRAGMA user_version = {FORMAT_VERSION}"
    ))?;
    // Sequences are outside the snapshot, but only ever ahead of it.
    let last_seq = from.query_scalar::<i64>("SELECT last_value FROM seq_counter", &[])?;
    let clock_ms = from.query_scalar::<i64>("SELECT last_value FROM clock_ms", &[])?;
    to.execute_statement(
        "UPDATE head SET last_seq = ?1, clock_ms = ?2",
        &values![last_seq, clock_ms],
    )?;
    for table in to.query_column::<String>(TABLE_NAMES_SQL, &[])? {
        let columns = copy::list_columns(to, &table)?;
        let read = |select: &str, on_row: RowCallback| {
            copy::fetch_rows(from, select, FETCH_ROW_COUNT, on_row)
        };
        copy::copy_table(read, to, &table, &columns, progress)?;
    }
    to.execute_script("COMMIT")
}

fn is_valid_backup(database: &Path) -> Result<bool> {
    let sql: &mut dyn Sql = &mut Connection::open_connection(database)?;
    let is_intact =
        sql.query_scalar::<String>("PRAGMA quick_check(1)", &[])?.as_deref() == Some("ok");
    Ok(is_intact && sql.query_scalar::<i64>("SELECT last_seq FROM head", &[])?.is_some())
}

/// The caller's thread may belong to another runtime.
fn prepare_on_own_runtime(
    settings: &Arc<Settings>,
    staging_directory: &Path,
    clock: Clock,
) -> Result<RestoreReport> {
    let prepare_stage = async {
        let location = StoreLocation::Directory(staging_directory.into());
        let store = Store::open_at_location(location, settings.clone(), clock).await?;
        let restored = prepare_restored_store(&store).await;
        store.close_store().await;
        restored
    };
    let run = || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        runtime.map_err(|error| build_rejection(error.to_string()))?.block_on(prepare_stage)
    };
    let restored = std::thread::scope(|scope| scope.spawn(run).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
    // Only the database file is moved to the store's location, so it must include the WAL's pages.
    Connection::open_connection(&staging_directory.join(DATABASE_FILE))?
        .execute_script("PRAGMA wal_checkpoint(TRUNCATE)")?;
    Ok(restored)
}

async fn prepare_restored_store(store: &Store) -> Result<RestoreReport> {
    let taken_ms = store.run_read(|sql| sql.query_scalar("SELECT clock_ms FROM head", &[])).await?;
    let taken_ms = taken_ms.unwrap_or(0);
    let settings = store.get_settings();
    let mut recovery = RecoveryReport::default();
    let mut is_rollback_recorded = false;
    for (name, destination) in settings.destinations.iter().filter(|(_, it)| it.has_receipts()) {
        if settings.iter_routes_to(name).all(|route| route.settings.balance.is_none()) {
            continue;
        }
        let mut database = open_database(destination)?;
        let verification = store.verify_link(destination, &mut database, None).await;
        let verification = verification.map_err(|error| {
            build_rejection(format!(
                "nothing was restored, because {}",
                error.into_store_error(name)
            ))
        })?;
        recovery.balance_count += verification.recovery.balance_count;
        recovery.foreign_receipt_count += verification.recovery.foreign_receipt_count;
        is_rollback_recorded |= verification.was_store_behind;
    }
    let outstanding = store
        .run_write(move |txn| txn.pause_restored_store(taken_ms, is_rollback_recorded))
        .await?;
    let unverified_routes = store.list_unverified_routes().await?;
    Ok(RestoreReport { taken_ms, outstanding_counts: outstanding, recovery, unverified_routes })
}

impl Txn<'_> {
    /// Returns [`RestoreReport::outstanding_counts`].
    fn pause_restored_store(
        &mut self,
        taken_ms: i64,
        is_rollback_recorded: bool,
    ) -> Result<Vec<(String, i64, i64)>> {
        if !is_rollback_recorded {
            self.record_store_rollback(self.context.last_seq)?;
        }
        let end_ms = self.now_ms();
        self.record_lost_period(LostPeriod { start_ms: taken_ms, end_ms, resumed_ms: None })?;
        self.get_sql()
            .execute_statement("UPDATE owed SET lease = NULL WHERE lease IS NOT NULL", &[])?;
        let counters = StoredCounters::load_counters(self.get_sql())?;
        let mut outstanding = Vec::new();
        for name in self.settings.clone().destinations.keys() {
            let earlier_reason = metadata::load_metadata(self.get_sql(), &format_pause_name(name))?;
            let earlier_reason =
                earlier_reason.map(|metadata| format!("; also, {}", metadata.value));
            let reason = format!(
                "the store was restored from a backup{}",
                earlier_reason.unwrap_or_default()
            );
            self.set_metadata(&format_pause_name(name), &reason)?;
            let count = |state| counters.get_delivery_count(name, state);
            let stalled_count = count(DeliveryState::Dead) + count(DeliveryState::InDoubt);
            outstanding.push((
                name.clone(),
                count(DeliveryState::Pending) + stalled_count,
                stalled_count,
            ));
        }
        self.insert_audit_entry(
            "command line",
            "restore",
            "the store, with every destination paused",
        )?;
        Ok(outstanding)
    }
}

fn get_parent_directory(file: &Path) -> &Path {
    file.parent().filter(|directory| !directory.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn build_rejection(cause: String) -> StoreError {
    StoreError::Rejected(cause)
}
