//! Outbound deliveries: claiming them under a lease, and recording their outcomes.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use foldhash::HashMap;
use hookonce_core::delivery::{Attempt, Delivery, DeliveryState, Seq, Transition};
use hookonce_core::event::Payload;
use hookonce_core::rules::receipts::LinkReport;
use hookonce_core::settings::Destination;
use hookonce_sql::DatabaseMarker;

use crate::backend::sql::values;
use crate::deliveries::claim::ClaimCursors;
use crate::deliveries::pause::load_pause_reason;
use crate::events::{self, StoredEvent};
use crate::receipts::load_link;
use crate::writer::Job;
use crate::writer::transaction::Txn;
use crate::{Result, Store, StoreError, build_corruption_error, deliveries};

/// The lease duration of a delivery that Hookonce pushes. A running node renews the lease.
pub const LEASE_DURATION: Duration = Duration::from_secs(10);

/// The right to settle one delivery. It is invalid once the delivery has been claimed again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Lease {
    pub seq: Seq,
    pub token: Seq,
}

#[derive(Clone, Debug)]
pub struct Settlement {
    pub lease: Lease,
    pub transition: Transition,
    /// `None` if no attempt was made.
    pub attempt: Option<Attempt>,
}

/// One request to a destination's queue: it applies `settlements`, then claims due deliveries.
#[derive(Clone, Debug)]
pub struct SettleAndClaimRequest {
    pub destination: Arc<Destination>,
    pub settlements: Vec<Settlement>,
    /// Pauses the destination, for this reason.
    pub pause_reason: Option<String>,
    /// For a destination with receipts.
    pub link_report: Option<LinkReport>,
    pub count_max: usize,
    /// A single delivery may exceed this limit.
    pub bytes_max: usize,
    pub lease_duration: Duration,
}

#[derive(Debug, Default)]
pub struct SettleAndClaimResponse {
    pub deliveries: Vec<ClaimedDelivery>,
    /// The leases of the settlements that changed nothing, because they were invalid.
    pub invalid_leases: Vec<Lease>,
    /// How long until more may be due. `None` if nothing is pending, or `count_max` was 0.
    pub next_due: Option<Duration>,
    /// Why the destination is paused.
    pub pause_reason: Option<String>,
    /// The link has changed or was rolled back since the node that sent `link_report` verified it.
    pub is_link_stale: bool,
    /// The store's clock.
    pub now_ms: i64,
}

/// A leased delivery, with all that is needed to send it.
#[derive(Clone, Debug)]
pub struct ClaimedDelivery {
    pub lease: Lease,
    pub delivery: Delivery,
    pub event: Arc<StoredEvent>,
    pub body: Bytes,
    /// For a destination with receipts. Without it, the link must be verified and the delivery claimed again.
    pub marker: Option<Arc<DatabaseMarker>>,
}

impl SettleAndClaimRequest {
    /// A request that settles and claims nothing.
    pub fn new(destination: Arc<Destination>) -> SettleAndClaimRequest {
        SettleAndClaimRequest {
            destination,
            settlements: Vec::new(),
            pause_reason: None,
            link_report: None,
            count_max: 0,
            bytes_max: 8 << 20,
            lease_duration: LEASE_DURATION,
        }
    }
}

impl Store {
    /// The request shares a commit with the incoming events.
    pub async fn settle_and_claim(
        &self,
        request: SettleAndClaimRequest,
    ) -> Result<SettleAndClaimResponse> {
        self.submit_job(|reply| Job::SettleAndClaim(request, reply)).await
    }
}

/// What a delivery without a `body` expression sends.
pub fn get_default_body(destination: &Destination, payload: &Payload) -> Bytes {
    if destination.signs_as_source() { payload.body.clone() } else { payload.get_event_bytes() }
}

pub fn format_pause_name(destination: &str) -> String {
    format!("paused:{destination}")
}

impl Txn<'_> {
    pub fn settle_and_claim(
        &mut self,
        mut request: SettleAndClaimRequest,
        cursors: &mut ClaimCursors,
    ) -> Result<SettleAndClaimResponse> {
        let invalid_leases = self.settle_deliveries(
            &request.destination.name,
            std::mem::take(&mut request.settlements),
        )?;
        let name = &request.destination.name;
        if let Some(reason) = &request.pause_reason {
            self.set_metadata(&format_pause_name(name), reason)?;
        }
        let has_receipts = request.destination.has_receipts();
        let stored_link = if has_receipts { load_link(self.get_sql(), name)? } else { None };
        let mut link = stored_link.clone();
        let report = request.link_report.as_ref();
        let is_verified = link.as_mut().zip(report).is_some_and(|(link, it)| link.apply_report(it));
        let mut claimed = SettleAndClaimResponse {
            invalid_leases,
            pause_reason: load_pause_reason(self.get_sql(), name, link.as_ref())?,
            is_link_stale: !is_verified && report.is_some_and(|report| report.is_verified),
            now_ms: self.now_ms(),
            ..SettleAndClaimResponse::default()
        };
        if request.count_max > 0
            && claimed.pause_reason.is_none()
            && self.check_settings_current().is_ok()
        {
            let (seqs, next_due_ms) = self.select_due_deliveries(&request, cursors)?;
            claimed.deliveries = self.lease_deliveries(&request, &seqs)?;
            // A delivery that was just leased is due again when its lease expires.
            let lease = (!seqs.is_empty()).then_some(request.lease_duration);
            let wait = next_due_ms
                .map(|due_ms| Duration::from_millis((due_ms - claimed.now_ms).max(0) as u64));
            claimed.next_due = wait.into_iter().chain(lease).min();
        }
        if let Some(link) = link.as_mut().filter(|_| is_verified && !claimed.deliveries.is_empty())
        {
            let marker = Arc::new(self.advance_stamp(link));
            claimed.deliveries.iter_mut().for_each(|leased| leased.marker = Some(marker.clone()));
        }
        if let Some(link) = link.filter(|link| Some(link) != stored_link.as_ref()) {
            self.save_link(name, &link)?;
        }
        Ok(claimed)
    }

    /// Returns the invalid leases.
    fn settle_deliveries(
        &mut self,
        destination: &str,
        settlements: Vec<Settlement>,
    ) -> Result<Vec<Lease>> {
        if settlements.is_empty() {
            return Ok(Vec::new());
        }
        let seqs: Vec<_> = settlements.iter().map(|settlement| settlement.lease.seq).collect();
        let rows = deliveries::load_outstanding(self.get_sql(), &seqs)?
            .into_iter()
            .filter(|row| row.destination == destination);
        let mut leased: HashMap<_, _> =
            rows.filter_map(|row| Some((Lease { seq: row.seq, token: row.lease? }, row))).collect();
        let mut valid = Vec::new();
        let mut invalid_leases = Vec::new();
        for settlement in settlements {
            match leased.remove(&settlement.lease) {
                Some(delivery) => valid.push((delivery, settlement)),
                None => invalid_leases.push(settlement.lease),
            }
        }
        self.delete_deliveries(valid.iter().map(|(delivery, _)| delivery))?;
        let advance = |(mut delivery, settlement): (Delivery, Settlement)| {
            delivery.apply_transition(
                settlement.transition,
                settlement.attempt,
                self.context.now_ms,
            );
            delivery
        };
        let settled: Vec<_> = valid.into_iter().map(advance).collect();
        // This persists the current time, against which a later clock regression is detected.
        self.context.allocate_seq();
        self.insert_deliveries(&settled)?;
        Ok(invalid_leases)
    }

    fn lease_deliveries(
        &mut self,
        request: &SettleAndClaimRequest,
        seqs: &[Seq],
    ) -> Result<Vec<ClaimedDelivery>> {
        if seqs.is_empty() {
            return Ok(Vec::new());
        }
        let mut chosen = deliveries::load_outstanding(self.get_sql(), seqs)?;
        chosen.sort_by_key(|delivery| (delivery.due_ms, delivery.seq));
        for delivery in chosen.iter_mut().filter(|delivery| delivery.awaited_contact.is_some()) {
            self.render_waiting_delivery(delivery)?;
        }
        chosen.retain(|delivery| {
            delivery.awaited_contact.is_none() && delivery.state == DeliveryState::Pending
        });
        let events = self.load_delivery_events(&chosen, &request.destination)?;
        if request.destination.may_count_duplicates() {
            self.mark_possibly_sent(&request.destination.name, &mut chosen, &events)?;
        }

        // A non-null `lease` has expired, so its holder may have sent the delivery.
        let update = "UPDATE owed SET unknown_outcomes = unknown_outcomes + CASE WHEN lease IS NULL THEN 0 ELSE 1 END,
            lease = ?2, due_ms = ?3, changed_ms = ?4, first_claimed_ms = coalesce(first_claimed_ms, ?4) WHERE seq = ?1";
        let token = self.context.allocate_seq();
        let now_ms = self.now_ms();
        let seqs: Vec<_> = chosen.iter().map(|delivery| delivery.seq).collect();
        self.get_sql().execute_statement(
            update,
            &values![&seqs, token, now_ms + request.lease_duration.as_millis() as i64, now_ms],
        )?;

        let leased_deliveries = chosen.into_iter().map(|mut delivery| {
            delivery.unknown_outcome_count += i64::from(delivery.lease.replace(token).is_some());
            delivery.first_claimed_ms.get_or_insert(now_ms);
            let event = events.get(&delivery.event)?.clone();
            let body = delivery.body.clone().or_else(|| {
                Some(get_default_body(&request.destination, event.payload.as_ref()?))
            })?;
            Some(ClaimedDelivery {
                lease: Lease { seq: delivery.seq, token },
                delivery,
                event,
                body,
                marker: None,
            })
        });
        leased_deliveries
            .collect::<Option<_>>()
            .ok_or_else(|| build_corruption_error("the event of an owed delivery"))
    }

    fn load_delivery_events(
        &mut self,
        chosen: &[Delivery],
        destination: &Destination,
    ) -> Result<HashMap<Seq, Arc<StoredEvent>>, StoreError> {
        let event_seqs: Vec<_> = chosen.iter().map(|delivery| delivery.event).collect();
        let with_payload = chosen
            .iter()
            .filter(|delivery| delivery.body.is_none() || destination.signs_as_source());
        let mut payloads = events::load_payloads(
            self.get_sql(),
            &with_payload.map(|delivery| delivery.event).collect::<Vec<_>>(),
        )?;
        let mut stored = HashMap::default();
        for record in events::load_records(self.get_sql(), &event_seqs)? {
            stored.entry(record.seq).or_insert_with(|| {
                Arc::new(StoredEvent { payload: payloads.remove(&record.seq), record })
            });
        }
        Ok(stored)
    }
}
