//! A request that Hookonce has signed in its provider's scheme.

use bytes::Bytes;
use http::{HeaderMap, Method};
use jiff::Timestamp;
use url::Url;

use super::{ReceivedEvents, Request, SigningKeys, Source, VerificationError};

#[derive(Clone, Debug)]
pub struct SignedWebhook {
    pub headers: HeaderMap,
    pub body: Bytes,
    /// What the provider adds to the URL's query. Twilio signs JSON by a hash there.
    pub query: Option<String>,
}

impl SignedWebhook {
    /// Returns `endpoint` with `query` appended.
    pub fn build_url(&self, endpoint: &Url) -> Url {
        let mut url = endpoint.clone();
        if let Some(added_query) = &self.query {
            let existing_query = endpoint
                .query()
                .map(|existing_query| format!("{existing_query}&"))
                .unwrap_or_default();
            url.set_query(Some(&(existing_query + added_query)));
        }
        url
    }

    /// Passes the request to `source` in process, as if it was received at `endpoint`.
    pub fn submit_to_source(
        &self,
        source: &Source,
        endpoint: &Url,
        now: Timestamp,
    ) -> Result<ReceivedEvents, VerificationError> {
        let url = self.build_url(endpoint);
        let SignedWebhook { headers, body, .. } = self;
        let query = url.query().unwrap_or_default();
        let request = Request { method: &Method::POST, query, headers, body };
        source.receive_request(&request, &SigningKeys::default(), now)
    }
}
