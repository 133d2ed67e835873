//! The embedded store: SQLite in WAL mode, synced before every commit returns.

mod checkpoint;
mod connection;
mod state_log;
#[cfg(test)]
mod tests;

use std::fs::{DirBuilder, File, OpenOptions, TryLockError};
use std::io::{Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;
use std::time::Duration;

use checkpoint::Checkpointer;
pub use connection::Connection;
use hookonce_core::key::Key;
use hookonce_core::rules::{StateCache, TransactionContext};
use rusqlite::config::DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE;
pub use state_log::SharedStateLog;
use state_log::StateLog;

use crate::backend::sql::{Backend, EntryCallback, Sql, TransactionStart, values};
use crate::schema::{self, FORMAT_VERSION};
use crate::{Clock, Result, StoreError, build_corruption_error};

pub const DATABASE_FILE: &str = "hookonce.db";

/// Fields drop in order, so the lock and the checkpointer's files outlive the connection.
pub struct SqliteBackend {
    db: Connection,
    checkpointer: Checkpointer,
    pub log: SharedStateLog,
    clock: Clock,
    _lock: File,
}

impl SqliteBackend {
    pub fn open_backend(directory: &Path, clock: Clock) -> Result<SqliteBackend> {
        let build_error = |error: std::io::Error| {
            StoreError::Rejected(format!(
                "cannot use {} as the store: {error}",
                directory.display()
            ))
        };
        create_store_directory(directory).map_err(build_error)?;
        let mut lock = open_private_file(&directory.join("lock")).map_err(build_error)?;
        match lock.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => return Err(build_in_use_error(directory, lock)),
            Err(TryLockError::Error(error)) => return Err(build_error(error)),
        }
        let path = directory.join(DATABASE_FILE);
        // SQLite gives the WAL the permissions of this file.
        let file = open_private_file(&path).map_err(build_error)?;
        let mut db = Connection::open_connection(&path)?;
        migrate_schema(&mut db)?;
        // A full disk must not stop the start, and the id only improves a message.
        let _ = lock.set_len(0).and_then(|()| write!(lock, "{}", std::process::id()));
        let log = SharedStateLog::default();
        log.with_log(&mut db, |_, _| Ok(()))?;
        let index = open_private_file(&directory.join(format!("{DATABASE_FILE}-shm")))
            .map_err(build_error)?;
        let checkpointer =
            Checkpointer::spawn_thread(&mut db, Connection::open_connection(&path)?, file, index)?;
        Ok(SqliteBackend { checkpointer, db, log, clock, _lock: lock })
    }

    /// Merges all state entries into the table `memory`.
    pub fn merge_log(&mut self) -> Result<()> {
        while !self.log.with_log(&mut self.db, |log, _| Ok(log.is_empty()))? {
            self.merge_state_log()?;
        }
        Ok(())
    }

    /// Runs `change`, then commits.
    fn commit_with_change(
        &mut self,
        change: impl FnOnce(&mut StateLog, &mut Connection) -> Result<()>,
    ) -> Result<()> {
        self.log.with_log(&mut self.db, |log, db| {
            change(log, db)?;
            db.execute_statement("COMMIT", &[])
        })?;
        self.checkpointer.checkpoint_after_commit(&mut self.db);
        Ok(())
    }
}

impl Drop for SqliteBackend {
    fn drop(&mut self) {
        self.checkpointer.stop_thread(&self.db);
    }
}

impl Backend for SqliteBackend {
    fn begin_transaction(&mut self) -> Result<TransactionStart> {
        self.db.execute_statement("BEGIN IMMEDIATE", &[])?;
        let now_ms = (self.clock)();
        let mut head =
            self.get_sql().collect_rows("SELECT last_seq, clock_ms FROM head", &[], |row| {
                Ok(TransactionStart {
                    context: TransactionContext { now_ms, last_seq: row.take_value()? },
                    previous_ms: row.take_value()?,
                    settings_fingerprint: None,
                })
            })?;
        head.pop().ok_or_else(|| build_corruption_error("the table `head`"))
    }

    fn get_sql(&mut self) -> &mut dyn Sql {
        &mut self.db
    }

    fn load_entries(&mut self, keys: &[Key], on_entry: &mut EntryCallback) -> Result<()> {
        self.log.with_log(&mut self.db, |log, db| log.load_entries(db, keys, on_entry))
    }

    fn commit_transaction(
        &mut self,
        state_cache: &StateCache,
        context: Option<TransactionContext>,
    ) -> Result<()> {
        if let Some(context) = context {
            self.db.execute_statement(
                "UPDATE head SET last_seq = ?1, clock_ms = ?2",
                &values![context.last_seq, context.now_ms],
            )?;
        }
        self.commit_with_change(|log, db| log.append_changes(db, state_cache))
    }

    fn roll_back_transaction(&mut self, is_store_failure: bool) {
        // After some errors SQLite has rolled back by itself.
        let _ = self.db.execute_statement("ROLLBACK", &[]);
        if is_store_failure {
            self.log.discard_log();
        }
    }

    fn request_purge(&mut self) {
        self.checkpointer.request_purge();
    }

    fn is_purge_pending(&self) -> bool {
        self.checkpointer.is_purge_pending()
    }

    fn get_idle_merge_delay(&self) -> Option<Duration> {
        self.log.get_idle_merge_delay()
    }

    fn merge_state_log(&mut self) -> Result<()> {
        self.db.execute_statement("BEGIN IMMEDIATE", &[])?;
        self.commit_with_change(StateLog::merge_while_idle)
    }
}

pub fn open_reader(directory: &Path) -> Result<Connection> {
    let mut reader = Connection::open_connection(&directory.join(DATABASE_FILE))?;
    reader.execute_script("PRAGMA query_only = ON; PRAGMA cache_size = -1000")?;
    Ok(reader)
}

/// Opens a store that may have no gateway, and leaves its files as they are.
pub fn open_inspector(directory: &Path) -> Result<Connection> {
    // Closing the last connection would merge a crashed gateway's WAL into the database file.
    let has_wal = directory.join(format!("{DATABASE_FILE}-wal")).exists();
    let reader = open_reader(directory)?;
    reader.raw.set_db_config(SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, has_wal)?;
    Ok(reader)
}

/// 0 for an empty database.
pub fn read_format(sql: &mut dyn Sql) -> Result<usize> {
    Ok(sql.query_scalar("PRAGMA user_version", &[])?.unwrap_or(0))
}

fn migrate_schema(db: &mut Connection) -> Result<()> {
    db.raw.set_db_config(SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    let stored_format = read_format(db)?;
    schema::validate_format(db, stored_format)?;
    db.raw.set_db_config(SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, false)?;
    // Each page costs system calls, and 8 KiB pages need half as many for the same bytes. An idle gateway
    // keeps its cache, and a larger cache has no measurable benefit.
    db.execute_script(
        "PRAGMA page_size = 8192; PRAGMA journal_mode = WAL; PRAGMA journal_size_limit = 67108864;
         PRAGMA cache_size = -2000; PRAGMA secure_delete = ON",
    )?;
    if stored_format < FORMAT_VERSION {
        let script = schema::build_migration(stored_format, "sqlite");
        db.execute_script(&format!(
            "BEGIN; {script}\nPRAGMA user_version = {FORMAT_VERSION}; COMMIT"
        ))?;
    }
    Ok(())
}

pub fn create_store_directory(directory: &Path) -> std::io::Result<()> {
    if !directory.is_dir() {
        DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
        // It will hold the admin token and the senders' bodies.
        open_private_file(&directory.join(".gitignore"))?.write_all(b"*\n")?;
        // Otherwise a power failure could lose the directory, with all files that were synced inside it.
        File::open(directory.join(".."))?.sync_all()?;
    }
    Ok(())
}

fn open_private_file(path: &Path) -> std::io::Result<File> {
    OpenOptions::new().read(true).write(true).create(true).truncate(false).mode(0o600).open(path)
}

fn build_in_use_error(directory: &Path, mut lock: File) -> StoreError {
    let mut owner = String::new();
    let _ = lock.read_to_string(&mut owner);
    StoreError::Rejected(format!(
        "the store {} is in use by another Hookonce (process {owner}); stop that one, or use PostgreSQL to run several",
        directory.display()
    ))
}
