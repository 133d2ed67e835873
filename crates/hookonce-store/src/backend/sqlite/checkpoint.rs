//! Copies the WAL into the database on a thread of its own, so that commits do not wait for it.
//!
//! It works in small steps, since a commit's fsync queues behind all other writes to the disk. SQLite
//! reuses the WAL only after a checkpoint without concurrent writes. So once the WAL is long, the writer
//! checkpoints the few remaining pages between two of its transactions.
//!
//! `secure_delete` zeroes a deleted row only in the page's newest version. A purge copies that
//! version over the one in the database, and truncates the WAL, which holds the others.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rusqlite::config::DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE;

use super::Connection;
use crate::{Result, StoreError};

/// A step starts each time the WAL grows by this many pages (2 MiB).
const WAL_STEP_PAGES: i32 = if cfg!(test) { 16 } else { 256 };
/// From this size the WAL is restarted.
const WAL_RESTART_THRESHOLD_PAGES: i32 = 8 * WAL_STEP_PAGES;
/// Above this size the writer waits for the thread, and briefly for readers that block the checkpoint.
const WAL_BLOCKING_THRESHOLD_PAGES: i32 = 8 * WAL_RESTART_THRESHOLD_PAGES;
const INDEX_HEADER_BYTES: usize = 96;
/// How long the writer's own checkpoint waits for readers.
const READER_TIMEOUT: Duration = Duration::from_millis(200);
/// The delay after a failed purge, so that a long reader such as a backup does not stall each commit.
const PURGE_RETRY_DELAY: Duration = Duration::from_secs(2);

pub struct Checkpointer {
    step_sender: Option<Sender<()>>,
    /// For each step, whether what it copied is on disk.
    result_receiver: Receiver<bool>,
    /// The WAL's index. It stays open, since closing a file drops the process's locks on it.
    wal_index: File,
    /// An fsync has failed. The OS may have dropped pages that SQLite considers copied, and the next fsync
    /// would succeed without them. So the WAL must be copied again from its start.
    has_sync_failed: bool,
    thread: Option<JoinHandle<()>>,
    is_running: bool,
    /// The WAL's size after the last commit.
    wal_page_count: Arc<AtomicI32>,
    /// The WAL's size when the last step began.
    checked_pages: i32,
    /// The first commit from this time on is followed by a purge.
    purge_due: Option<Instant>,
}

impl Checkpointer {
    /// `file` is the database file, `index` its `-shm`, and `thread_connection` a second connection to it.
    pub fn spawn_thread(
        writer: &mut Connection,
        thread_connection: Connection,
        file: File,
        index: File,
    ) -> Result<Checkpointer> {
        let pages = Arc::new(AtomicI32::new(0));
        let reported = pages.clone();
        // This hook also replaces SQLite's own automatic checkpoints.
        writer.raw.wal_hook(Some(move |_: &mut rusqlite::hooks::Wal, pages: i32| {
            reported.store(pages, Ordering::Relaxed);
            Ok(())
        }))?;
        let (start, step_receiver) = mpsc::channel();
        let (result_sender, done) = mpsc::channel();
        let thread = std::thread::Builder::new().name("checkpoint".into()).spawn(move || {
            for () in step_receiver {
                if let Err(error) = run_checkpoint(&thread_connection, "PASSIVE") {
                    tracing::warn!(%error, "a checkpoint failed; it will be tried again");
                }
                // SQLite syncs only in the checkpoint that reaches the end.
                let _ = result_sender.send(file.sync_data().is_ok());
            }
        });
        let thread = Some(thread.map_err(|error| StoreError::Unavailable(error.to_string()))?);
        Ok(Checkpointer {
            step_sender: Some(start),
            result_receiver: done,
            wal_index: index,
            has_sync_failed: false,
            thread,
            is_running: false,
            wal_page_count: pages,
            checked_pages: 0,
            // The last process may have crashed between an erasure's commit and its purge.
            purge_due: Some(Instant::now()),
        })
    }

    pub fn request_purge(&mut self) {
        self.purge_due.get_or_insert_with(Instant::now);
    }

    pub fn is_purge_pending(&self) -> bool {
        self.purge_due.is_some()
    }

    pub fn checkpoint_after_commit(&mut self, writer: &mut Connection) {
        let pages = self.wal_page_count.load(Ordering::Relaxed);
        if pages < self.checked_pages {
            self.checked_pages = 0;
        }
        let is_over_threshold = pages > WAL_BLOCKING_THRESHOLD_PAGES;
        let is_lagging =
            is_over_threshold && pages - self.checked_pages > WAL_RESTART_THRESHOLD_PAGES;
        let is_purge_due = self.purge_due.is_some_and(|due| due <= Instant::now());
        let must_wait = self.is_running && (is_lagging || is_purge_due);
        let step_result = if must_wait {
            self.result_receiver.recv().ok()
        } else {
            self.result_receiver.try_recv().ok()
        };
        self.is_running &= step_result.is_none();
        self.has_sync_failed |= step_result == Some(false);
        if self.has_sync_failed {
            // SQLite rebuilds an index whose header is corrupt, and then considers no page copied. This is
            // safe only just after a successful commit; otherwise it could restore a failed commit from the
            // WAL.
            self.has_sync_failed =
                self.wal_index.write_all_at(&[0; INDEX_HEADER_BYTES], 0).is_err();
            self.checked_pages = 0;
        } else if is_purge_due {
            let is_purged = run_writer_checkpoint(writer, "TRUNCATE") == Ok(true);
            self.purge_due = (!is_purged).then(|| Instant::now() + PURGE_RETRY_DELAY);
            self.checked_pages = if is_purged { 0 } else { pages };
            self.wal_page_count.store(self.checked_pages, Ordering::Relaxed);
        } else if step_result.is_some() && pages >= WAL_RESTART_THRESHOLD_PAGES {
            // If this fails the WAL goes on growing, and the next step tries again.
            let _ = run_writer_checkpoint(
                writer,
                if is_over_threshold { "RESTART" } else { "PASSIVE" },
            );
            self.checked_pages = pages;
        } else if !self.is_running && pages - self.checked_pages >= WAL_STEP_PAGES {
            self.is_running = self.step_sender.as_ref().is_some_and(|start| start.send(()).is_ok());
            self.checked_pages = pages;
        }
    }

    /// Stops the thread. Closing `writer` then deletes the WAL, unless the next start needs it.
    pub fn stop_thread(&mut self, writer: &Connection) {
        self.step_sender = None;
        self.thread.take().map(JoinHandle::join);
        let has_sync_failed = self.has_sync_failed || self.result_receiver.try_recv() == Ok(false);
        let _ = writer.raw.set_db_config(SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, has_sync_failed);
    }
}

fn run_writer_checkpoint(writer: &mut Connection, mode: &str) -> Result<bool> {
    let _ = writer.raw.busy_timeout(READER_TIMEOUT);
    let result = run_checkpoint(writer, mode);
    let _ = writer.raw.busy_timeout(super::connection::BUSY_TIMEOUT);
    result
}

/// Returns false if another connection kept the checkpoint from completing in `mode`.
fn run_checkpoint(db: &Connection, mode: &str) -> Result<bool> {
    let pragma = format!("PRAGMA wal_checkpoint({mode})");
    Ok(db.raw.query_row(&pragma, [], |row| row.get::<_, i64>(0))? == 0)
}
