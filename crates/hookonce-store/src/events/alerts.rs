//! Storing an alert as an event, with its delivery.

use bytes::Bytes;
use hookonce_core::event::Payload;
use hookonce_core::rules::PreparedEvent;

use crate::{Result, Store, metadata};

impl Store {
    /// Does nothing if any node has raised an alert of this `name` within `thresholds.repeat`. `alert` is
    /// its JSON.
    pub async fn raise_alert(&self, name: &str, alert: Bytes) -> Result<()> {
        let name = format!("alerted:{name}");
        self.run_write(move |txn| {
            let settings = txn.settings.clone();
            let now_ms = txn.now_ms();
            let is_recent = metadata::load_metadata(txn.get_sql(), &name)?.is_some_and(|last| {
                (now_ms - last.updated_ms).abs() < settings.thresholds.repeat.as_millis()
            });
            let Some(event_source) = settings.alerts.as_ref().filter(|_| !is_recent) else {
                return Ok(());
            };
            let payload = Payload { span: 0..alert.len(), body: alert, ..Payload::default() };
            txn.ingest_events(&[PreparedEvent::new(
                event_source.clone(),
                event_source.source.identify_event(payload),
                now_ms,
                None,
            )])?;
            txn.set_metadata(&name, "")
        })
        .await
    }
}
