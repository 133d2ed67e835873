//! Deliveries that wait for a contact or for a `once` key, and the transfer of keys between them.

use hookonce_core::delivery::{Delivery, DeliveryState, Seq};
use hookonce_core::key::Key;
use hookonce_core::rules::operator::{can_preempt_once_key, is_fulfilled_by, release_once_key};
use hookonce_core::rules::{self, EventOutcome, FulfilledHold, PreparedEvent};
use hookonce_core::settings::Route;

use crate::counters::ISSUED_COUNTER;
use crate::operator::find_route;
use crate::writer::transaction::Txn;
use crate::{Result, StoreError, deliveries, events};

impl Txn<'_> {
    /// Renders the body of a delivery whose contact has arrived or whose wait has timed out, and stores the
    /// result: ready to send, waiting for another contact, or dead.
    pub fn render_waiting_delivery(&mut self, delivery: &mut Delivery) -> Result<()> {
        self.delete_deliveries([&*delivery])?;
        match self.render_body(delivery) {
            Ok(()) => {}
            Err(StoreError::Rejected(cause)) => {
                (delivery.state, delivery.reason) = (DeliveryState::Dead, Some(cause));
                self.release_once_key(delivery)?;
            }
            Err(error) => return Err(error),
        }
        self.insert_deliveries(std::slice::from_ref(delivery))
    }

    /// Transfers the `once` key from event `first` to event `seq`, which `route` has skipped, if the
    /// delivery of `first` still waits for a contact and that of `seq` needs none.
    pub fn transfer_once_key(
        &mut self,
        (seq, prepared_event): (Seq, &PreparedEvent),
        route: &Route,
        (first, value): (Seq, &str),
    ) -> Result<()> {
        let key = Some(Key::from_once(&route.scope, value));
        let is_waiting = |delivery: &Delivery| {
            Key::from_delivery_id(&delivery.id) == key
                && delivery.state.is_outstanding()
                && delivery.awaited_contact.is_some()
        };
        let created = deliveries::list_by_events(self.get_sql(), &[first])?;
        let Some(mut waiting) = created.into_iter().find(is_waiting) else { return Ok(()) };
        self.load_contacts(waiting.awaited_contact)?;
        if !can_preempt_once_key(
            &waiting,
            seq,
            prepared_event,
            route,
            &self.state_cache,
            self.now_ms(),
        ) {
            return Ok(());
        }
        self.delete_deliveries([&waiting])?;
        if !self.release_once_key(&mut waiting)? {
            return self.insert_deliveries(&[waiting]);
        }
        self.insert_deliveries(&[
            waiting.into_discarded(&format!("event {seq} had what it waited for"), None)
        ])?;
        self.reroute_automatically(seq, Some(route.name.clone())).map(drop)
    }

    /// Converts a `once` delivery whose row is deleted into a placeholder, if it has had no effect. Another
    /// event can then acquire its key. Returns whether the key was released.
    pub fn release_once_key(&mut self, delivery: &mut Delivery) -> Result<bool> {
        let settings = self.settings.clone();
        let route =
            settings.find_route(&delivery.route).filter(|route| route.settings.once.is_some());
        let event = events::load_records(self.get_sql(), &[delivery.event])?.pop();
        let Some((route, event)) = route.zip(event) else { return Ok(false) };
        self.load_entries(Key::from_delivery_id(&delivery.id))?;
        let event_key =
            Key::from_event(settings.sources[&route.settings.from].get_stored_name(), &event.id);
        let original = delivery.clone();
        if !release_once_key(delivery, route, event_key, &mut self.state_cache) {
            return Ok(false);
        }
        self.counters.add_count(ISSUED_COUNTER, &route.scope, -1);
        self.unblock_next_deliveries([&original].into_iter())?;
        Ok(true)
    }

    pub fn discard_held_deliveries(&mut self, hold: &FulfilledHold) -> Result<()> {
        let mut held = deliveries::list_by_events(self.get_sql(), &hold.held_events)?;
        held.retain(|delivery| is_fulfilled_by(delivery, hold.key));
        self.discard_deliveries(held, "its `once` key has been taken since it was held")
    }

    fn render_body(&mut self, delivery: &mut Delivery) -> Result<()> {
        let stored = events::load_stored_event(self.get_sql(), delivery.event)?;
        let is_stale = stored.record.outcome == EventOutcome::Stale;
        let prepared_event = self.prepare_stored_event(stored, None)?;
        self.load_contacts(delivery.awaited_contact)?;
        let route = find_route(&self.settings, delivery)?;
        rules::render_delivery_body(
            delivery,
            route,
            prepared_event.build_hook(is_stale),
            &self.state_cache.contacts,
            self.context.now_ms,
        )
        .map_err(StoreError::Rejected)
    }
}
