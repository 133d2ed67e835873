//! What this node has observed of each destination. `status`, alerts and metrics read it.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

#[derive(Clone, Default)]
pub struct DestinationHealth(Arc<Mutex<HashMap<String, HealthStatus>>>);

#[derive(Clone, Debug, Default)]
pub struct HealthStatus {
    /// The circuit breaker is open.
    pub is_down: bool,
    /// Why the destination accepts nothing until a setting is fixed.
    pub hold_cause: Option<String>,
}

impl DestinationHealth {
    pub fn get_status(&self, destination: &str) -> HealthStatus {
        self.0.lock().get(destination).cloned().unwrap_or_default()
    }

    pub(crate) fn set_down(&self, destination: &str, is_down: bool) {
        self.0.lock().entry(destination.into()).or_default().is_down = is_down;
        if is_down {
            tracing::warn!(destination, "the destination is down; only probes go out");
        } else {
            tracing::info!(destination, "the destination answers again");
        }
    }

    pub(crate) fn set_hold_cause(&self, destination: &str, cause: Option<&str>) {
        self.0.lock().entry(destination.into()).or_default().hold_cause = cause.map(String::from);
    }

    /// New settings start new dispatchers, whose circuit breakers are closed.
    pub(crate) fn reset_statuses(&self) {
        self.0.lock().clear();
    }
}
