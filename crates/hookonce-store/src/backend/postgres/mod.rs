//! The PostgreSQL store. One advisory lock serializes the nodes, each of which commits all that it has
//! queued in the meantime. So there is no deadlock and no race between nodes, and sequence numbers are
//! allocated in commit order.
//!
//! Nothing outlives a transaction (no session setting, lock or named statement), as PgBouncer's transaction
//! mode requires.

mod connection;
mod values;

pub use connection::Connection;
use connection::{StartResponse, TypedQuery};
use hookonce_core::key::Key;
use hookonce_core::rules::{StateCache, TransactionContext};
use hookonce_core::settings::Secret;
use tokio_postgres::Row;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::Type;

use crate::backend::sql::{Backend, EntryCallback, Sql, TransactionStart, values};
use crate::schema::{self, FORMAT_VERSION};
use crate::{Result, StoreError, build_corruption_error};

/// The advisory lock that writers hold: "hookonce" in ASCII.
const WRITE_LOCK_ID: i64 = 0x686f_6f6b_6f6e_6365;
/// How many times, for one second each, a node waits for the lock before it responds with 503.
const LOCK_WAITS_MAX: usize = 8;

/// Raises `synchronous_commit` where the server's default would let a commit be lost.
const DURABILITY_SQL: &str = "SELECT set_config('synchronous_commit', 'on', true)
    WHERE current_setting('synchronous_commit') <> 'remote_apply'";

const TRANSACTION_START_SQL: &str = "SELECT (extract(epoch FROM clock_timestamp()) * 1000)::bigint,
    (SELECT last_value FROM seq_counter), (SELECT last_value FROM clock_ms),
    (SELECT value FROM facts WHERE name = 'settings')";

const LOAD_ENTRIES_SQL: &str = "SELECT key, entry FROM memory WHERE key = ANY($1)";

/// Logical replication copies the tables without the sequence, whose numbers would be allocated again.
const ADVANCE_SEQUENCE_SQL: &str = "SELECT setval('seq_counter', top) FROM (SELECT greatest(
    (SELECT max(seq) FROM events), (SELECT max(seq) FROM owed), (SELECT max(seq) FROM ended),
    (SELECT max(seq) FROM audit), (SELECT max(seq) FROM calls)) AS top) AS tables
    WHERE top > (SELECT last_value FROM seq_counter)";

pub struct PostgresBackend {
    db: Connection,
}

impl PostgresBackend {
    pub fn open_backend(url: &Secret) -> Result<PostgresBackend> {
        let mut cluster = PostgresBackend { db: Connection::open_connection(url)? };
        cluster.acquire_write_lock("", None)?;
        let sql = cluster.get_sql();
        let stored_format = read_format(sql)?;
        schema::validate_format(sql, stored_format)?;
        if stored_format == 0 {
            // `IF NOT EXISTS` would require the `CREATE` privilege even if the schema already exists.
            if sql.query_scalar::<i64>(
                "SELECT count(*) FROM pg_namespace WHERE nspname = 'hookonce'",
                &[],
            )? == Some(0)
            {
                sql.execute_script("CREATE SCHEMA hookonce")?;
            }
            sql.execute_script(
                "CREATE TABLE format (version BIGINT NOT NULL); INSERT INTO format VALUES (0)",
            )?;
        }
        if stored_format < FORMAT_VERSION {
            let script = schema::build_migration(stored_format, "postgres")
                .replace("INTEGER", "BIGINT")
                .replace("BLOB", "BYTEA");
            cluster.db.run_migration(&format!(
                "SET LOCAL lock_timeout = '30s'; {script}\nUPDATE format SET version = {FORMAT_VERSION}"
            ))?;
        }
        cluster.get_sql().execute_script(&format!("{ADVANCE_SEQUENCE_SQL}; COMMIT"))?;
        Ok(cluster)
    }

    /// Starts a transaction and acquires the lock. `next_sql` and `query` follow in the same round trip.
    fn acquire_write_lock(
        &mut self,
        next_sql: &str,
        query: Option<TypedQuery>,
    ) -> Result<StartResponse> {
        let begin = format!(
            "BEGIN ISOLATION LEVEL READ COMMITTED; {}; {DURABILITY_SQL}; SET LOCAL lock_timeout = '1s';
             SELECT pg_advisory_xact_lock({WRITE_LOCK_ID}); {next_sql}",
            connection::SETUP_SQL
        );
        for _ in 0..LOCK_WAITS_MAX {
            match self.db.start_transaction(&begin, query) {
                Err(failure) if failure.code == Some(SqlState::LOCK_NOT_AVAILABLE) => {
                    self.terminate_idle_lock_holder()?
                }
                // An idle connection may have been closed. Nothing was written, so retry on a new one.
                Err(failure) if failure.is_connection_reused => self.db.close_connection(),
                result => return Ok(result?),
            }
        }
        Err(StoreError::Unavailable("another node has held the write lock for too long".into()))
    }

    /// A node that hangs or loses its network in mid-transaction would block all others. Terminating its
    /// session rolls it back; a session that is waiting on the database itself is not terminated.
    fn terminate_idle_lock_holder(&mut self) -> Result<()> {
        self.db.execute_script(&format!(
            "ROLLBACK; SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid)
             WHERE locktype = 'advisory' AND granted AND datname = current_database()
               AND (classid::bigint << 32 | objid::bigint) = {WRITE_LOCK_ID} AND wait_event_type = 'Client'
               AND state_change < clock_timestamp() - interval '900 ms'"
        ))
    }
}

impl Backend for PostgresBackend {
    fn begin_transaction(&mut self) -> Result<TransactionStart> {
        read_transaction_start(self.acquire_write_lock(TRANSACTION_START_SQL, None)?.last_row)
    }

    fn begin_and_load_entries(
        &mut self,
        keys: &[Key],
        on_entry: &mut EntryCallback,
    ) -> Result<TransactionStart> {
        let keys = sort_keys(keys);
        let started = self.acquire_write_lock(
            TRANSACTION_START_SQL,
            Some((LOAD_ENTRIES_SQL, &[(&keys, Type::BYTEA_ARRAY)])),
        )?;
        read_entries(&started.rows, on_entry)?;
        read_transaction_start(started.last_row)
    }

    fn get_sql(&mut self) -> &mut dyn Sql {
        &mut self.db
    }

    fn load_entries(&mut self, keys: &[Key], on_entry: &mut EntryCallback) -> Result<()> {
        read_entries(
            &self.db.query_typed(LOAD_ENTRIES_SQL, &[(&sort_keys(keys), Type::BYTEA_ARRAY)])?,
            on_entry,
        )
    }

    fn commit_transaction(
        &mut self,
        state_cache: &StateCache,
        context: Option<TransactionContext>,
    ) -> Result<()> {
        let mut changes: Vec<_> = state_cache
            .list_changes()
            .map(|(key, entry, stored)| (key, entry.map(|entry| entry.to_bytes()), stored))
            .collect();
        changes.sort_unstable_by_key(|(key, ..)| *key);
        let outdated: Vec<&[u8]> =
            changes.iter().filter(|(.., stored)| *stored).map(|(key, ..)| &key.0[..]).collect();
        if !outdated.is_empty() {
            let delete = "DELETE FROM memory WHERE key = ANY($1)".into();
            self.db.pipeline_statement(delete, vec![(Box::new(outdated), Type::BYTEA_ARRAY)])?;
        }
        let rows =
            changes.iter().filter_map(|(key, entry, _)| Some(values![key, &entry.as_ref()?[..]]));
        self.db.insert_rows("memory", "key, entry", &rows.flatten().collect::<Vec<_>>())?;
        // `setval` writes to the WAL, so even a batch of duplicates waits for the synchronous standby.
        let update_sequences = context.map(|context| {
            format!(
                "SELECT setval('seq_counter', {}), setval('clock_ms', {});",
                context.last_seq, context.now_ms
            )
        });
        self.db.commit_transaction(&update_sequences.unwrap_or_default())
    }

    fn roll_back_transaction(&mut self, is_store_failure: bool) {
        if is_store_failure || self.db.execute_script("ROLLBACK").is_err() {
            self.db.close_connection();
        }
    }
}

/// 0 for a database without a store.
pub fn read_format(sql: &mut dyn Sql) -> Result<usize> {
    let exists =
        "SELECT count(*) FROM pg_tables WHERE schemaname = 'hookonce' AND tablename = 'format'";
    if sql.query_scalar::<i64>(exists, &[])? == Some(0) {
        return Ok(0);
    }
    sql.query_scalar("SELECT version FROM format", &[])?
        .ok_or_else(|| build_corruption_error("the table `format`"))
}

/// The server would sort them more slowly.
fn sort_keys(keys: &[Key]) -> Vec<&[u8]> {
    let mut keys: Vec<_> = keys.iter().map(|key| &key.0[..]).collect();
    keys.sort_unstable();
    keys
}

/// Reads the row of [`TRANSACTION_START_SQL`].
fn read_transaction_start(row: Vec<Option<String>>) -> Result<TransactionStart> {
    let mut row = row.into_iter();
    let mut number = || {
        row.next()
            .flatten()
            .and_then(|text| text.parse().ok())
            .ok_or_else(|| build_corruption_error("a sequence"))
    };
    let context = TransactionContext { now_ms: number()?, last_seq: number()? };
    let previous_ms = number()?;
    Ok(TransactionStart {
        context,
        previous_ms,
        settings_fingerprint: Some(row.next().flatten().unwrap_or_default()),
    })
}

/// Reads the rows of [`LOAD_ENTRIES_SQL`].
fn read_entries(rows: &[Row], on_entry: &mut EntryCallback) -> Result<()> {
    rows.iter().try_for_each(|row| {
        on_entry(
            Key::from_slice(row.get(0)).ok_or_else(|| build_corruption_error("a key"))?,
            row.get(1),
        )
    })
}
