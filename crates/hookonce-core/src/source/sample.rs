//! Synthetic requests in a provider's format.

use std::collections::BTreeMap;

use bytes::Bytes;
use jiff::Timestamp;
use serde::Deserialize;

use crate::event::Headers;

/// A preset's `[sample]`. In its strings, `$ID` and `$OBJECT` expand to 16 hex digits, `$NUMBER` and
/// `$OBJECT_NUMBER` to the same as integers, and `$SECONDS`, `$MILLIS` and `$TIME` to the time.
/// `$LATER` is `$SECONDS` plus 300.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SampleTemplate {
    #[serde(default)]
    headers: BTreeMap<String, String>,
    event: String,
    /// The body around `$EVENTS`, for a sender of batches.
    batch: Option<String>,
    /// What the sender changes when it retries: each text, with what replaces it.
    #[serde(default)]
    retry: BTreeMap<String, String>,
}

#[derive(Clone, Copy, Debug)]
pub struct SampleEvent {
    pub id: u64,
    pub object: u64,
    /// When it happened. A later event has a higher version.
    pub time: Timestamp,
}

impl Default for SampleTemplate {
    fn default() -> SampleTemplate {
        let event = r#"{"id":"evt_$ID","type":"order.paid","timestamp":"$TIME","data":{"id":"ord_$OBJECT","version":$SECONDS,"amount_minor":59000}}"#;
        SampleTemplate {
            headers: BTreeMap::new(),
            event: event.into(),
            batch: None,
            retry: BTreeMap::new(),
        }
    }
}

impl SampleTemplate {
    /// Replaces the event template with a user-supplied `event`, and keeps `headers` and `batch`.
    pub fn with_event(self, event: String) -> SampleTemplate {
        SampleTemplate { event, ..self }
    }

    pub fn has_batch_template(&self) -> bool {
        self.batch.is_some()
    }

    /// Builds one request with `events`, as a retry if `retried`. Several events require
    /// [`has_batch_template`](Self::has_batch_template).
    pub fn build_request(&self, events: &[SampleEvent], retried: bool) -> (Headers, Bytes) {
        let fill = |text: &str, event: &SampleEvent| {
            let changes = self.retry.iter().filter(|_| retried);
            // A user's own event may have a space after its colons.
            let change = |text: String, (from, to): (&String, &String)| {
                text.replace(from, to).replace(&from.replace("\":", "\": "), to)
            };
            event.expand_placeholders(&changes.fold(text.trim().into(), change))
        };
        let mut headers = Headers::default();
        let mut body = self.batch.as_deref().unwrap_or("$EVENTS").trim().to_owned();
        if let Some(first) = events.first() {
            self.headers.iter().for_each(|(name, value)| headers.push(name, &fill(value, first)));
            body = fill(&body, first);
        }
        let events: Vec<_> = events.iter().map(|event| fill(&self.event, event)).collect();
        (headers, body.replace("$EVENTS", &events.join(",")).into())
    }
}

impl SampleEvent {
    fn expand_placeholders(&self, text: &str) -> String {
        // At most 15 digits, since JavaScript handlers would round longer integers.
        let number = |seed: u64| (seed % 900_000_000_000_000 + 1).to_string();
        text.replace("$OBJECT_NUMBER", &number(self.object))
            .replace("$OBJECT", &format!("{:016x}", self.object))
            .replace("$NUMBER", &number(self.id))
            .replace("$ID", &format!("{:016X}", self.id))
            .replace("$SECONDS", &self.time.as_second().to_string())
            .replace("$LATER", &(self.time.as_second() + 300).to_string())
            .replace("$MILLIS", &self.time.as_millisecond().to_string())
            .replace("$TIME", &format!("{:.0}", self.time))
    }
}
