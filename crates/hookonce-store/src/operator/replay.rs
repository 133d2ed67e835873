//! Replaying completed deliveries.

use foldhash::{HashMap, HashSet};
use hookonce_core::delivery::{Delivery, Seq};
use hookonce_core::key::Key;
use hookonce_core::rules::operator::{EffectHistory, ReplayContext, ReplayOptions, plan_replay};

use crate::backend::sql::values;
use crate::receipts::load_link;
use crate::writer::transaction::Txn;
use crate::{ActionReport, Result, StoreError, deliveries, events};

impl Txn<'_> {
    pub(super) fn replay_deliveries(
        &mut self,
        originals: Vec<Delivery>,
        options: ReplayOptions,
        report: &mut ActionReport,
    ) -> Result<()> {
        let settings = self.settings.clone();
        let event_seqs: Vec<_> = originals.iter().map(|row| row.event).collect();
        let select = "SELECT seq FROM bodies WHERE seq = ?1";
        let with_bodies: HashSet<Seq> =
            self.get_sql().query_column(select, &values![&event_seqs])?.into_iter().collect();
        let mut objects = HashMap::default();
        for event in events::load_records(self.get_sql(), &event_seqs)? {
            let event_source =
                settings.find_source(&event.source).filter(|_| event.version.is_some());
            if let Some((event_source, id)) = event_source.zip(event.object) {
                let key =
                    Key::from_object(event_source.get_stored_name(), event.kind.as_deref(), &id);
                objects.insert(event.seq, (event_source, key));
            }
        }
        self.load_entries(objects.values().map(|(_, key)| *key))?;
        let mut histories = HashMap::<String, EffectHistory>::default();
        let stored = deliveries::list_by_events(self.get_sql(), &event_seqs)?;
        for replay in stored.iter().filter(|row| row.replay_of.is_some()) {
            histories.entry(replay.id.clone()).or_default().add_delivery(replay);
        }

        let mut accepted_times = HashMap::default();
        for destination in settings.destinations.values().filter(|it| it.has_receipts()) {
            let link = load_link(self.get_sql(), &destination.name)?;
            accepted_times.extend(link.map(|link| (&destination.name, link.accepted_ms)));
        }

        let mut replays = Vec::new();
        for original in originals {
            let seq = original.seq;
            let newest = objects.get(&original.event).and_then(|(event_source, key)| {
                self.state_cache.find_object(*key)?.get_newest(event_source)
            });
            let destination = settings.find_destination(&original.destination).map(AsRef::as_ref);
            let context = ReplayContext {
                destination,
                database_accepted_ms: destination
                    .and_then(|it| accepted_times.get(&it.name).copied()),
                history: histories.get(&original.id).copied().unwrap_or_default(),
                is_event_body_stored: with_bodies.contains(&original.event),
                newer_version: newest
                    .filter(|(_, holder)| *holder != original.event)
                    .map(|(version, _)| version),
            };
            let replay =
                plan_replay(original, options, context, &mut self.context).map_err(|error| {
                    StoreError::Rejected(format!("delivery {seq} cannot be replayed: {error}"))
                });
            if let Some(replay) = report.record_result(seq, replay)? {
                histories.entry(replay.id.clone()).or_default().add_delivery(&replay);
                replays.push(replay);
            }
        }
        report.created.extend(replays.iter().map(|replay| replay.seq));
        self.enqueue_deliveries(replays)
    }
}
