//! The rows of `events` and `bodies`.

pub mod alerts;
pub mod ingest;
pub mod quarantine;
pub mod signature_failures;

use foldhash::HashMap;
use hookonce_core::delivery::{ReasonCode, Seq};
use hookonce_core::event::{Headers, Payload};
use hookonce_core::key::Key;
use hookonce_core::rules::{EventOutcome, SkippedRoute};

use crate::backend::sql::{Row, Sql, Value, values};
use crate::{Result, Store, StoreError};

pub const COLUMNS: &str = "seq, source, id, type, kind, object, version, time_ms, received_ms, outcome, reason, reason_code, notes, previous, guard_key, repeats, repeated_ms, erased";
pub const BODY_COLUMNS: &str = "seq, span_start, span_end, headers, body";
const READ_BYTES_MAX: usize = 4 << 20;

#[derive(Clone, Debug, PartialEq)]
pub struct EventRecord {
    pub seq: Seq,
    pub source: String,
    pub id: String,
    pub event_type: Option<String>,
    pub kind: Option<String>,
    pub object: Option<String>,
    pub version: Option<String>,
    pub time_ms: Option<i64>,
    pub received_ms: i64,
    pub outcome: EventOutcome,
    pub reason: Option<String>,
    pub reason_code: Option<ReasonCode>,
    pub notes: Vec<SkippedRoute>,
    /// The event that arrived before it for the same object.
    pub previous: Option<Seq>,
    pub guard_key: Option<Key>,
    pub duplicate_count: i64,
    pub last_duplicate_ms: Option<i64>,
    /// Its content was withdrawn, and is blanked in the stored body.
    pub erased: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct StoredEvent {
    pub record: EventRecord,
    /// `None` if it was pruned or not requested.
    pub payload: Option<Payload>,
}

impl EventRecord {
    /// Reads [`COLUMNS`].
    pub(crate) fn from_row(row: &mut Row) -> Result<EventRecord> {
        Ok(EventRecord {
            seq: row.take_value()?,
            source: row.take_value()?,
            id: row.take_value()?,
            event_type: row.take_value()?,
            kind: row.take_value()?,
            object: row.take_value()?,
            version: row.take_value()?,
            time_ms: row.take_value()?,
            received_ms: row.take_value()?,
            outcome: row.take_named()?,
            reason: row.take_value()?,
            reason_code: row.take_optional_named()?,
            notes: row.take_list()?,
            previous: row.take_value()?,
            guard_key: row.take_value()?,
            duplicate_count: row.take_value()?,
            last_duplicate_ms: row.take_value()?,
            erased: row.take_value()?,
        })
    }
}

/// The values of [`BODY_COLUMNS`].
pub fn to_body_values(seq: Seq, payload: &Payload) -> [Value<'_>; 5] {
    values![seq, payload.span.start, payload.span.end, &payload.headers.0, &payload.body]
}

pub fn load_records(sql: &mut dyn Sql, seqs: &[Seq]) -> Result<Vec<EventRecord>> {
    sql.collect_rows(
        &format!("SELECT {COLUMNS} FROM events WHERE seq = ?1"),
        &values![seqs],
        EventRecord::from_row,
    )
}

pub fn load_payloads(sql: &mut dyn Sql, seqs: &[Seq]) -> Result<HashMap<Seq, Payload>> {
    let rows = sql.collect_rows(
        &format!("SELECT {BODY_COLUMNS} FROM bodies WHERE seq = ?1"),
        &values![seqs],
        |row| {
            Ok((
                row.take_value()?,
                Payload {
                    span: row.take_value()?..row.take_value()?,
                    headers: Headers(row.take_value()?),
                    body: row.take_value()?,
                },
            ))
        },
    )?;
    Ok(rows.into_iter().collect())
}

pub fn load_stored_event(sql: &mut dyn Sql, seq: Seq) -> Result<StoredEvent> {
    let record = load_records(sql, &[seq])?
        .pop()
        .ok_or_else(|| StoreError::NotFound(format!("there is no event {seq}")))?;
    Ok(StoredEvent { record, payload: load_payloads(sql, &[seq])?.remove(&seq) })
}

/// Returns the leading events of `sizes`, until their body sizes reach `READ_BYTES_MAX`.
pub fn limit_to_read_size(sizes: Vec<(Seq, usize)>) -> Vec<Seq> {
    let mut bytes = 0;
    let fits = |(_, size): &(Seq, usize)| {
        bytes += size;
        bytes - size < READ_BYTES_MAX
    };
    sizes.into_iter().take_while(fits).map(|(seq, _)| seq).collect()
}

impl Store {
    /// The bodies of as many of `seqs`, newest first, as fit in one read.
    pub async fn get_payloads(&self, seqs: Vec<Seq>) -> Result<HashMap<Seq, Payload>> {
        self.run_read(move |sql| {
            let select = "SELECT seq, CAST(length(body) AS BIGINT) FROM bodies WHERE seq = ?1";
            let mut sizes = sql.collect_rows(select, &values![&seqs], |row| {
                Ok((row.take_value()?, row.take_value()?))
            })?;
            sizes.sort_unstable_by(|a, b| b.cmp(a));
            load_payloads(sql, &limit_to_read_size(sizes))
        })
        .await
    }

    pub async fn get_event(&self, seq: Seq) -> Result<StoredEvent> {
        self.run_read(move |sql| load_stored_event(sql, seq)).await
    }
}
