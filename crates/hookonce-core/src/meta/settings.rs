use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::region::Region;
use crate::host::is_secure_url;

/// The maximum number of events that Meta accepts in one request.
const BATCH_LIMIT: usize = 1000;

/// The Conversions API endpoint, and how user data is normalised.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct MetaSettings {
    /// The id of the dataset (pixel), from Events Manager.
    pub dataset_id: String,
    /// The country of phone numbers written without a calling code, as two letters: `TH`.
    pub default_country: Option<String>,
    /// The base URL of the Graph API.
    #[serde(default = "default_api_url")]
    pub api_url: String,
    /// The version of the Graph API.
    #[serde(default = "default_api_version")]
    pub api_version: String,
    /// Store and log each event without sending it.
    #[serde(default)]
    pub dry_run: bool,
    /// Shows the events under Test Events in Events Manager. Meta still counts them.
    pub test_event_code: Option<String>,
    /// The maximum number of events in one request, from 1 to 1000. Batches form only under a backlog.
    #[serde(default = "default_batch_max")]
    pub batch_max: usize,
}

fn default_api_url() -> String {
    "https://graph.facebook.com".into()
}

fn default_api_version() -> String {
    "v26.0".into()
}

// One lost response makes a whole batch's outcome unknown, so the default is well under `BATCH_LIMIT`.
fn default_batch_max() -> usize {
    100
}

impl MetaSettings {
    /// The default settings for one dataset.
    pub fn new(dataset_id: impl Into<String>) -> Self {
        Self {
            dataset_id: dataset_id.into(),
            default_country: None,
            api_url: default_api_url(),
            api_version: default_api_version(),
            dry_run: false,
            test_event_code: None,
            batch_max: default_batch_max(),
        }
    }

    /// The error is the key of the first invalid setting, and a message with the remedy.
    pub fn validate_settings(&self) -> Result<(), (&'static str, &'static str)> {
        let is_numeric =
            |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
        if !is_numeric(&self.dataset_id) {
            return Err((
                "dataset_id",
                "a dataset id is all digits; copy it from the dataset's settings in Events Manager",
            ));
        }
        if self.default_country.is_some() && self.find_default_region().is_none() {
            return Err((
                "default_country",
                "no such country; write its two-letter code, such as \"TH\"",
            ));
        }
        let version = self.api_version.strip_prefix('v').and_then(|rest| rest.split_once('.'));
        if !version.is_some_and(|(major, minor)| is_numeric(major) && is_numeric(minor)) {
            return Err(("api_version", "write the version as Meta does, such as \"v26.0\""));
        }
        let is_base_url = |url: url::Url| {
            matches!(url.scheme(), "http" | "https") && is_secure_url(&url) && url.query().is_none()
        };
        if !url::Url::parse(&self.api_url).is_ok_and(is_base_url) {
            return Err((
                "api_url",
                "write an address without a query, with https unless it is private, or leave it out to reach Meta",
            ));
        }
        if !(1..=BATCH_LIMIT).contains(&self.batch_max) {
            return Err(("batch_max", "Meta takes from 1 to 1000 events in a request"));
        }
        Ok(())
    }

    /// The URL that events are posted to.
    pub fn build_events_url(&self) -> String {
        format!(
            "{}/{}/{}/events",
            self.api_url.trim_end_matches('/'),
            self.api_version,
            self.dataset_id
        )
    }

    pub(super) fn find_default_region(&self) -> Option<&'static Region> {
        Region::find_by_code_or_name(self.default_country.as_deref()?)
    }
}
