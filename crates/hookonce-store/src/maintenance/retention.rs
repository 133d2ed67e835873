//! Pruning expired data. Each step selects rows on a read connection and then makes a small write, so that
//! ingest continues between the steps.

use foldhash::HashSet;
use hookonce_core::delivery::Seq;
use hookonce_core::key::Key;
use hookonce_core::rules::StateEntry;

use crate::backend::sql::{Sql, values};
use crate::events::quarantine::UNRESOLVED_CONDITION;
use crate::queries::listing;
use crate::writer::transaction::Txn;
use crate::{Result, RetentionTime, Store, deliveries, events, metadata};

/// A step ends at either limit.
const STEP_ROWS_MAX: usize = 500;
const STEP_BYTES_MAX: usize = 4 << 20;
/// The metadata entry that records that events were pruned since `memory` was last swept, and since when.
const SWEEP_PENDING_NAME: &str = "unswept";
/// `memory` is swept at most this many times in the retention period of a key.
const SWEEPS_PER_PERIOD: i64 = 8;

/// The progress of a pruning pass. A pass starts with the default, and may be abandoned at any step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PruneStep {
    #[default]
    Calls,
    Contacts,
    /// The quarantined events that are over their source's quota.
    Quarantine,
    Bodies(Seq),
    Events(Seq),
    /// The keys that an event's row does not name: those of re-signed duplicates, and of content that could
    /// be withdrawn or could recur.
    OrphanedKeys(Key),
}

struct PruneCandidate {
    seq: Seq,
    received_ms: i64,
    bytes: usize,
    /// It has an outstanding delivery, an unconfirmed order or an unresolved quarantine.
    is_protected: bool,
}

impl Store {
    /// Runs one step, and returns the next unless the pass is complete. Ages are evaluated at `time`.
    pub async fn run_prune_step(
        &self,
        step: PruneStep,
        time: impl Into<RetentionTime>,
    ) -> Result<Option<PruneStep>> {
        let retention = self.get_settings().server.keep;
        let time = time.into();
        Ok(Some(match step {
            PruneStep::Calls if self.prune_call_bodies(&time).await? => step,
            PruneStep::Calls => PruneStep::Contacts,
            PruneStep::Contacts if self.prune_contacts(time.trusted_ms()).await? => step,
            PruneStep::Contacts => PruneStep::Quarantine,
            PruneStep::Quarantine if self.prune_quarantine_overflow(&time).await? => step,
            PruneStep::Quarantine => PruneStep::Bodies(0),
            PruneStep::Bodies(after) => {
                let next = self.prune_rows("bodies", after, retention.bodies.as_millis(), &time);
                next.await?.map_or(PruneStep::Events(0), PruneStep::Bodies)
            }
            PruneStep::Events(after) => {
                let next = self.prune_rows("events", after, retention.keys.as_millis(), &time);
                next.await?.map_or(PruneStep::OrphanedKeys(Key([0; 16])), PruneStep::Events)
            }
            // The sweep removes only the keys of pruned events, so a wrong wall clock is harmless.
            PruneStep::OrphanedKeys(after) => {
                return Ok(self
                    .sweep_orphaned_keys(after, time.wall_ms(), retention.keys.as_millis())
                    .await?
                    .map(PruneStep::OrphanedKeys));
            }
        }))
    }

    /// Drops the bodies of some calls whose keys have expired, or whose erasure waited for their
    /// outcome. Returns whether there were any.
    async fn prune_call_bodies(&self, time: &RetentionTime) -> Result<bool> {
        let time = time.clone();
        let select = "SELECT seq, created_ms, expires_ms FROM calls
            WHERE body IS NOT NULL AND expires_ms <= ?1 ORDER BY expires_ms LIMIT ?2";
        let expired = self.run_read(move |sql| {
            let seqs =
                sql.collect_rows(select, &values![time.wall_ms(), STEP_ROWS_MAX], |row| {
                    let seq = row.take_value()?;
                    let created_ms = row.take_value()?;
                    let ttl_ms = row.take_value::<i64>()? - created_ms;
                    Ok(time.is_expired(seq, created_ms, ttl_ms).then_some(seq))
                })?;
            Ok(seqs.into_iter().flatten().collect::<Vec<Seq>>())
        });
        let expired = expired.await?;
        if expired.is_empty() {
            return self.complete_deferred_call_erasures().await;
        }
        let update = "UPDATE calls SET body = NULL WHERE seq = ?1";
        self.run_write(move |txn| {
            txn.get_sql().execute_statement(update, &values![&expired]).map(|_| true)
        })
        .await
    }

    /// Returns whether any contact was deleted.
    async fn prune_contacts(&self, now_ms: i64) -> Result<bool> {
        const EXPIRED: &str = "SELECT key FROM contacts WHERE expires_ms <= ?1 LIMIT ?2";
        let found =
            self.run_read(move |sql| sql.query_scalar::<Key>(EXPIRED, &values![now_ms, 1i64]));
        if found.await?.is_none() {
            return Ok(false);
        }
        let delete = format!("DELETE FROM contacts WHERE key IN ({EXPIRED})");
        self.run_write(move |txn| {
            Ok(txn.get_sql().execute_statement(&delete, &values![now_ms, STEP_ROWS_MAX])? > 0)
        })
        .await
    }

    /// Returns the `seq` to continue after, unless it has reached unexpired rows.
    async fn prune_rows(
        &self,
        table: &'static str,
        after: Seq,
        period_ms: i64,
        time: &RetentionTime,
    ) -> Result<Option<Seq>> {
        let select = format!("SELECT seq FROM {table} WHERE seq > ?1 ORDER BY seq LIMIT ?2");
        let scan = self.run_read(move |sql| {
            let seqs = sql.query_column(&select, &values![after, STEP_ROWS_MAX])?;
            load_candidates(sql, &seqs)
        });
        let mut chosen = Vec::new();
        let mut next = None;
        let mut bytes = 0;
        for event in scan.await? {
            let is_expired = time.is_expired(event.seq, event.received_ms, period_ms);
            // An event stored while the clock was ahead must not block the pruning of later events.
            let is_unexpired =
                !is_expired && !time.has_future_timestamp(event.seq, event.received_ms);
            if is_unexpired || bytes >= STEP_BYTES_MAX {
                break;
            }
            next = Some(event.seq);
            if is_expired && !event.is_protected {
                chosen.push(event.seq);
                bytes += event.bytes;
            }
        }
        if !chosen.is_empty() {
            self.run_write(move |txn| {
                // An operator may have replayed one meanwhile.
                let unprotected = load_candidates(txn.get_sql(), &chosen)?
                    .into_iter()
                    .filter(|event| !event.is_protected);
                let seqs: Vec<_> = unprotected.map(|event| event.seq).collect();
                if table == "events" { txn.prune_events(&seqs) } else { txn.prune_bodies(&seqs) }
            })
            .await?;
        }
        Ok(next)
    }

    async fn sweep_orphaned_keys(
        &self,
        after: Key,
        now_ms: i64,
        ttl_ms: i64,
    ) -> Result<Option<Key>> {
        let scan = self.run_read(move |sql| {
            if metadata::load_metadata(sql, SWEEP_PENDING_NAME)?
                .is_none_or(|since| (now_ms - since.updated_ms).abs() < ttl_ms / SWEEPS_PER_PERIOD)
            {
                return Ok(None);
            }
            let first_unexpired_seq = listing::find_seqs_around_time(sql, now_ms - ttl_ms)?.1;
            let select = "SELECT key, entry FROM memory WHERE key > ?1 ORDER BY key LIMIT ?2";
            let rows = sql.collect_rows(select, &values![&after, 8 * STEP_ROWS_MAX], |row| {
                let key = row.take_value::<Key>()?;
                let entry = StateEntry::from_bytes(&row.take_value::<bytes::Bytes>()?);
                Ok((key, get_latest_event(entry.as_ref()).filter(|seq| *seq < first_unexpired_seq)))
            })?;
            let expired: Vec<_> =
                rows.iter().filter_map(|(key, seq)| Some((*key, (*seq)?))).collect();
            let seqs: Vec<_> = expired.iter().map(|(_, seq)| *seq).collect();
            let stored_seqs =
                sql.query_column("SELECT seq FROM events WHERE seq = ?1", &values![&seqs])?;
            let stored_seqs: HashSet<Seq> = stored_seqs.into_iter().collect();
            let orphaned_keys: Vec<_> =
                expired.into_iter().filter(|(_, seq)| !stored_seqs.contains(seq)).collect();
            Ok(Some((orphaned_keys, rows.last().map(|(key, _)| *key))))
        });
        let Some((orphaned_keys, next)) = scan.await? else { return Ok(None) };
        if next.is_none() {
            self.run_write(|txn| txn.delete_metadata(SWEEP_PENDING_NAME)).await?;
        } else if !orphaned_keys.is_empty() {
            self.run_write(move |txn| txn.delete_event_keys(&orphaned_keys)).await?;
        }
        Ok(next)
    }
}

impl Txn<'_> {
    fn prune_bodies(&mut self, seqs: &[Seq]) -> Result<()> {
        self.get_sql().execute_statement("DELETE FROM bodies WHERE seq = ?1", &values![seqs])?;
        let completed = deliveries::list_delivery_seqs(self.get_sql(), "ended", seqs)?;
        let update = "UPDATE ended SET body = NULL WHERE seq = ?1 AND body IS NOT NULL";
        self.get_sql().execute_statement(update, &values![&completed]).map(drop)
    }

    fn prune_events(&mut self, seqs: &[Seq]) -> Result<()> {
        let mut keys = Vec::new();
        for event in events::load_records(self.get_sql(), seqs)? {
            let source = self
                .settings
                .find_source(&event.source)
                .map_or(&*event.source, |event_source| event_source.get_stored_name());
            let event_keys =
                [Key::from_event(source, &event.id)].into_iter().chain(event.guard_key);
            keys.extend(event_keys.map(|key| (key, event.seq)));
        }
        self.delete_event_keys(&keys)?;
        let completed = deliveries::list_delivery_seqs(self.get_sql(), "ended", seqs)?;
        for (table, seqs) in [("bodies", seqs), ("ended", &completed), ("events", seqs)] {
            self.get_sql().execute_statement(
                &format!("DELETE FROM {table} WHERE seq = ?1"),
                &values![seqs],
            )?;
        }
        match metadata::load_metadata(self.get_sql(), SWEEP_PENDING_NAME)? {
            Some(_) => Ok(()),
            None => self.set_metadata(SWEEP_PENDING_NAME, ""),
        }
    }

    /// Deletes each key that still belongs to the event that it is paired with.
    fn delete_event_keys(&mut self, keys: &[(Key, Seq)]) -> Result<()> {
        self.load_entries(keys.iter().map(|(key, _)| *key))?;
        for (key, seq) in keys {
            if get_latest_event(self.state_cache.get_entry(*key)) == Some(*seq) {
                self.state_cache.remove_entry(*key);
            }
        }
        Ok(())
    }
}

/// The event with which `entry` is pruned. Versions, `once` keys and balances are never pruned.
fn get_latest_event(entry: Option<&StateEntry>) -> Option<Seq> {
    match entry? {
        StateEntry::Event(seq) | StateEntry::Content { first_seq: seq, .. } => Some(*seq),
        StateEntry::Subject { events, withdrawn: false } => events.iter().max().copied(),
        _ => None,
    }
}

fn load_candidates(sql: &mut dyn Sql, seqs: &[Seq]) -> Result<Vec<PruneCandidate>> {
    let select = format!("SELECT seq, received_ms,
        CAST(coalesce((SELECT length(body) FROM bodies WHERE bodies.seq = events.seq), 0) AS BIGINT),
        (SELECT count(*) FROM unconfirmed WHERE event = events.seq) + CASE WHEN {UNRESOLVED_CONDITION} THEN 1 ELSE 0 END
        FROM events WHERE seq = ?1 ORDER BY seq");
    let outstanding = deliveries::list_event_delivery_pairs(sql, "owed", seqs)?
        .into_iter()
        .map(|(event, _)| event);
    let outstanding: HashSet<_> = outstanding.collect();
    sql.collect_rows(&select, &values![seqs], |row| {
        let seq = row.take_value()?;
        Ok(PruneCandidate {
            seq,
            received_ms: row.take_value()?,
            bytes: row.take_value()?,
            is_protected: row.take_value::<bool>()? || outstanding.contains(&seq),
        })
    })
}
