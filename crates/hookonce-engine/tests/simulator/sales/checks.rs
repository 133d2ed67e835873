//! Invariants of every request to Meta, and of each sale's final state.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use hookonce_core::delivery::{Delivery, DeliveryState};
use hookonce_sandbox::meta::MetaMock;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::CaseCounts;
use crate::network::{RecordedRequest, SimulatedNetwork};
use crate::simulation::{HOUR_MS, WEEK_MS};

const REJECTED_REASON: &str = "Meta refused the event";
const TOO_OLD_REASON: &str = "more than 7 days ago";
/// Meta's error codes for throttling and for a bad token, with which it stores no event.
const NO_EFFECT_ERROR_CODES: [u32; 4] = [4, 17, 80004, 190];

pub struct SalesChecker {
    pub meta: MetaMock,
    pub network: Arc<SimulatedNetwork>,
    /// The number of requests in `network` that have been checked.
    checked_request_count: usize,
    sales: BTreeMap<usize, SaleHistory>,
    /// Why deliveries have needed an operator.
    reasons: Vec<(DeliveryState, String)>,
    permitted_duplicate_count: usize,
}

#[derive(Default)]
struct SaleHistory {
    body: Option<String>,
    /// The requests that contained the sale, since the last duplicate that an operator permitted.
    request_indexes: Vec<usize>,
    /// The number of further duplicates that an operator has permitted.
    duplicate_allowance: usize,
    /// A restore has lost the record of its attempts.
    is_history_lost: bool,
}

pub fn get_sale_number(delivery: &Delivery) -> Option<usize> {
    delivery.effect.as_ref()?.parse().ok()
}

impl SalesChecker {
    pub fn new(meta: MetaMock, network: Arc<SimulatedNetwork>) -> SalesChecker {
        let (checked_request_count, sales, reasons, permitted_duplicate_count) = Default::default();
        SalesChecker {
            meta,
            network,
            checked_request_count,
            sales,
            reasons,
            permitted_duplicate_count,
        }
    }

    /// Checks the requests sent since the last call.
    pub fn check_requests(&mut self) {
        let requests = self.network.lock_request_log();
        for (index, sent_request) in requests.iter().enumerate().skip(self.checked_request_count) {
            for body in parse_request_events(sent_request) {
                let event: Value = serde_json::from_str(&body).unwrap();
                let number = event["custom_data"]["value"].as_u64().unwrap() as usize;
                let sale = self.sales.entry(number).or_default();
                assert_eq!(event["event_id"], number.to_string(), "one sale has one id");
                let first = sale.body.get_or_insert_with(|| body.clone());
                assert_eq!(*first, body, "one sale has two bodies");
                let age_ms = sent_request.sent_ms - event["event_time"].as_i64().unwrap() * 1000;
                assert!(age_ms < WEEK_MS, "sale {number} was sent at an age of {age_ms} ms");

                let window_ms = if event["action_source"] == "chat" { 48 * HOUR_MS } else { 0 };
                let first_stored = sale
                    .request_indexes
                    .iter()
                    .map(|index| &requests[*index])
                    .find(|earlier| is_possibly_stored(earlier));
                if first_stored
                    .is_some_and(|first| sent_request.sent_ms - first.sent_ms >= window_ms)
                {
                    assert!(
                        sale.duplicate_allowance > 0,
                        "a copy that Meta would count was sent: {body}"
                    );
                    (sale.duplicate_allowance, sale.request_indexes) =
                        (sale.duplicate_allowance - 1, Vec::new());
                    self.permitted_duplicate_count += 1;
                }
                sale.request_indexes.push(index);
            }
        }
        self.checked_request_count = requests.len();
    }

    pub fn record_retries(&mut self, deliveries: &[Delivery]) {
        self.check_states(deliveries);
        for sale in deliveries
            .iter()
            .filter(|delivery| delivery.state == DeliveryState::InDoubt)
            .filter_map(get_sale_number)
        {
            self.sales.entry(sale).or_default().duplicate_allowance += 1;
        }
    }

    /// The documented limit of a restore: a sale that the backup lacks is rendered and sent again.
    pub fn record_restore(&mut self, missing_sales: impl Iterator<Item = usize>) {
        for number in missing_sales {
            if let Some(sale) = self.sales.get_mut(&number) {
                *sale = SaleHistory { is_history_lost: true, ..SaleHistory::default() };
            }
        }
    }

    /// Asserts that each delivery's state is consistent with what Meta has.
    fn check_states(&mut self, deliveries: &[Delivery]) {
        let copies = self.count_copies_by_sale();
        for delivery in deliveries {
            let reason = delivery.reason.clone().unwrap_or_default();
            let is_stored =
                get_sale_number(delivery).is_some_and(|sale| copies.contains_key(&sale));
            let sale = get_sale_number(delivery).and_then(|sale| self.sales.get(&sale));
            let is_consistent = match delivery.state {
                DeliveryState::Delivered => is_stored,
                // The sandbox can reject an event that it has accepted before.
                DeliveryState::Dead => {
                    !is_stored
                        || reason.contains(REJECTED_REASON)
                        || sale.is_some_and(|history| history.is_history_lost)
                }
                DeliveryState::InDoubt => delivery.unknown_outcome_count > 0,
                _ => true,
            };
            assert!(is_consistent, "promise 6: Meta has it: {is_stored}, of {delivery:?}");
            self.reasons.push((delivery.state, reason));
        }
    }

    /// Requires that the faults have ended, every contact is stored, and every dead or in-doubt delivery
    /// has been retried.
    pub fn check_final_state(
        mut self,
        sale_count: usize,
        deliveries: &[Delivery],
        restore_count: usize,
    ) -> CaseCounts {
        self.check_states(deliveries);
        let copies = self.count_copies_by_sale();
        for sale in 0..sale_count {
            let sale_deliveries =
                || deliveries.iter().filter(|delivery| get_sale_number(delivery) == Some(sale));
            let originals =
                sale_deliveries().filter(|delivery| delivery.replay_of.is_none()).count();
            assert_eq!(originals, 1, "promises 3 and 6: the deliveries of sale {sale}");
            let copy_count_max =
                sale_deliveries().map(|delivery| 1 + delivery.unknown_outcome_count).sum();
            let copy_count = copies.get(&sale).copied().unwrap_or(0);
            assert!(
                restore_count > 0 || copy_count <= copy_count_max,
                "Meta has {copy_count} copies of sale {sale}"
            );
        }
        for delivery in deliveries.iter().filter(|delivery| delivery.state.is_outstanding()) {
            // Retrying a dead letter permits no duplicate, so it may have become in doubt.
            let reason = delivery.reason.as_deref().unwrap_or_default();
            let is_final = [REJECTED_REASON, TOO_OLD_REASON, "Meta may have it"]
                .iter()
                .any(|text| reason.contains(text));
            assert!(is_final, "work did not finish: {delivery:?}");
        }

        let requests = self.network.lock_request_log();
        let counters = self.meta.get_counters();
        let count_reasons = |state, substring: &str| {
            self.reasons
                .iter()
                .filter(|entry| entry.0 == state && entry.1.contains(substring))
                .count()
        };
        let batches =
            || requests.iter().filter(|sent_request| parse_request_events(sent_request).len() > 1);
        vec![
            ("sales", sale_count),
            ("sales at Meta", copies.len()),
            ("surplus copies at Meta", copies.values().map(|count| *count as usize - 1).sum()),
            ("requests", requests.len()),
            ("batches", batches().count()),
            (
                "batches refused",
                batches().filter(|sent_request| sent_request.get_error_code() == 100).count(),
            ),
            ("requests throttled", counters.throttled),
            ("requests with a bad token", counters.unauthorised),
            (
                "replies lost",
                requests.iter().filter(|sent_request| sent_request.is_response_lost).count(),
            ),
            ("found in doubt after 48 hours", count_reasons(DeliveryState::InDoubt, "48 hours")),
            (
                "found in doubt in Messenger",
                count_reasons(DeliveryState::InDoubt, "counts every copy"),
            ),
            ("found dead after 7 days", count_reasons(DeliveryState::Dead, TOO_OLD_REASON)),
            (
                "found dead without a contact",
                count_reasons(DeliveryState::Dead, "contact is missing"),
            ),
            ("found dead by Meta's refusal", count_reasons(DeliveryState::Dead, REJECTED_REASON)),
            ("copies that an operator risked", self.permitted_duplicate_count),
        ]
    }

    /// The number of copies that Meta has of each sale.
    fn count_copies_by_sale(&self) -> BTreeMap<usize, i64> {
        let mut copies = BTreeMap::new();
        for copy in self.meta.list_received_events() {
            *copies.entry(copy.event_id.unwrap().parse().unwrap()).or_default() += 1;
        }
        copies
    }
}

pub fn parse_request_events(sent_request: &RecordedRequest) -> Vec<String> {
    let body: HashMap<&str, Vec<&RawValue>> =
        serde_json::from_slice(sent_request.request.body()).unwrap();
    body["data"].iter().map(|event| event.get().into()).collect()
}

/// Meta stores neither a single event that it rejected nor a batch with an event that is too old.
fn is_possibly_stored(sent_request: &RecordedRequest) -> bool {
    let is_too_old = sent_request
        .response
        .as_ref()
        .is_some_and(|response| String::from_utf8_lossy(response.body()).contains(TOO_OLD_REASON));
    let code = sent_request.get_error_code();
    let is_rejected = code == 100 && (is_too_old || parse_request_events(sent_request).len() == 1);
    !is_rejected && NO_EFFECT_ERROR_CODES.iter().all(|no_effect_code| code != *no_effect_code)
}
