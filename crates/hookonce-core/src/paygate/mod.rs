//! The logic of calls to the `paygate` gateway: signing, request fingerprints, retries, order polling and
//! traffic rollout.

mod fingerprint;
mod order;
mod poll;
mod response;
mod rollout;
mod settings;
mod signing;

pub use fingerprint::{FingerprintError, RequestFingerprint};
pub use order::{FetchedOrder, OrderStatus, find_reference_in_webhook};
pub use poll::calculate_poll_delay;
pub use response::{GatewayErrorBody, ResponseClass, ResponseCode, calculate_retry_delay};
pub use rollout::{DayResult, GATE_DAYS, count_matching_days, find_hold_reason};
pub use settings::{ApiSettings, OrderPaths};
pub use signing::{API_VERSION, SignedLines, SignedRequest};
