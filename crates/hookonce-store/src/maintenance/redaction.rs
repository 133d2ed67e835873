//! Removes what can quote an erased event from its deliveries, and from the store's files.

use std::borrow::Cow;
use std::time::{Duration, Instant};

use hookonce_core::delivery::{Delivery, DeliveryState, ReasonCode};
use hookonce_core::rules::SkipReason;

use crate::backend::sql::{encode_json_list, values};
use crate::writer::transaction::Txn;
use crate::{EventRecord, Result, Store};

const ERASED_TEXT: &str = "details erased";
const SEND_WARNING: &str =
    "its event was erased, but it still holds the content and sends it on a retry unless discarded";
const PURGE_TIMEOUT: Duration = Duration::from_secs(4);
const PURGE_POLL_INTERVAL: Duration = Duration::from_millis(100);

impl Store {
    /// Overwrites the embedded store's copies of deleted rows. Returns false if a reader or a disk
    /// error prevents that for [`PURGE_TIMEOUT`]; later commits then try again.
    pub async fn purge_deleted_content(&self) -> Result<bool> {
        if self.is_shared() {
            return Ok(true);
        }
        let started = Instant::now();
        let mut is_requested = false;
        while started.elapsed() < PURGE_TIMEOUT {
            let check = self.run_write(move |txn| {
                if is_requested && !txn.backend.is_purge_pending() {
                    return Ok(true);
                }
                txn.backend.request_purge();
                // The purge follows a commit, which must be a durable one.
                txn.context.allocate_seq();
                Ok(false)
            });
            if check.await? {
                return Ok(true);
            }
            if std::mem::replace(&mut is_requested, true) {
                tokio::time::sleep(PURGE_POLL_INTERVAL).await;
            }
        }
        self.run_write(|txn| Ok(!txn.backend.is_purge_pending())).await
    }
}

impl Txn<'_> {
    /// Returns `deliveries` as they must be stored. While the delivery of an erased event is
    /// outstanding, its `history` keeps the errors of new attempts, which an operator needs to fix it.
    pub fn redact_erased<'d>(&mut self, deliveries: &'d [Delivery]) -> Cow<'d, [Delivery]> {
        if !deliveries.iter().any(|delivery| delivery.is_erased) {
            return Cow::Borrowed(deliveries);
        }
        let mut deliveries = deliveries.to_vec();
        for delivery in deliveries.iter_mut().filter(|delivery| delivery.is_erased) {
            redact_reason(delivery);
            if !delivery.state.is_outstanding() {
                redact_history(delivery);
                self.backend.request_purge();
            }
        }
        Cow::Owned(deliveries)
    }

    /// Marks a stored delivery as erased, and removes all that its attempts have quoted so far.
    pub fn redact_stored_delivery(&mut self, mut delivery: Delivery) -> Result<()> {
        redact_reason(&mut delivery);
        redact_history(&mut delivery);
        let table = if delivery.state.is_outstanding() { "owed" } else { "ended" };
        let update =
            format!("UPDATE {table} SET erased = 1, reason = ?2, history = ?3 WHERE seq = ?1");
        let history = encode_json_list(&delivery.history);
        self.get_sql()
            .execute_statement(&update, &values![delivery.seq, &delivery.reason, &history])
            .map(drop)
    }

    /// Marks a stored event as erased, and removes what its `reason` and `notes` quote.
    pub fn redact_stored_event(&mut self, event: &EventRecord) -> Result<()> {
        let mut notes = event.notes.clone();
        for note in &mut notes {
            if let SkipReason::Once { key, .. } = &mut note.why {
                *key = ERASED_TEXT.into();
            }
        }
        let reason = event.reason.as_ref().map(|_| ERASED_TEXT);
        let notes = encode_json_list(&notes);
        let update = "UPDATE events SET erased = 1, reason = ?2, notes = ?3 WHERE seq = ?1";
        self.get_sql().execute_statement(update, &values![event.seq, reason, &notes]).map(drop)
    }
}

/// Whether the delivery has bytes to send, which it keeps when its event is erased.
pub fn has_sendable_content(delivery: &Delivery) -> bool {
    delivery.state.is_outstanding()
        && !delivery.is_placeholder
        && delivery.awaited_contact.is_none()
}

fn redact_history(delivery: &mut Delivery) {
    delivery.history.iter_mut().for_each(|attempt| attempt.detail.clear());
}

fn redact_reason(delivery: &mut Delivery) {
    // A discard replaces the reason with a sentence that quotes nothing.
    if delivery.state == DeliveryState::Discarded
        || delivery.reason_code == Some(ReasonCode::DryRun)
    {
        return;
    }
    let text = match &delivery.reason {
        _ if has_sendable_content(delivery) => SEND_WARNING,
        Some(_) => ERASED_TEXT,
        None => return,
    };
    delivery.reason = Some(match delivery.history.last().and_then(|attempt| attempt.status) {
        Some(status) => format!("HTTP {status}: {text}"),
        None => text.into(),
    });
}
