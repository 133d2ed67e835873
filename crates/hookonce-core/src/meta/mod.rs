//! Meta's Conversions API: event preparation and response classification.

mod event;
mod normalise;
mod phone;
mod region;
mod request;
mod response;
mod settings;
#[cfg(test)]
mod tests;
mod user_data;

pub use event::{MetaError, prepare_event};
pub use request::{
    EventSummary, RESEND_WINDOW_MS, build_request_body, can_be_matched, check_age, is_deduplicated,
};
pub use response::{MetaResponseClass, classify_response};
pub use settings::MetaSettings;
