mod custom_settings;
mod forwarding;
mod fuzz;
mod handshakes;
mod line;
mod paygate;
mod payload_variants;
mod presets;
mod released_keys;
mod shared_data;
mod signatures;

use aws_lc_rs::hmac;

use super::*;

const NOW: i64 = 1_798_900_000;
const URL: &str = "https://shop.example/in/test";
const SECRET: &str = "00112233445566778899aabbccddeeff";

fn to_timestamp(seconds: i64) -> Timestamp {
    Timestamp::from_second(seconds).unwrap()
}

fn try_build_source(settings: &str) -> Result<Source, ValidationError> {
    let settings =
        toml::from_str(settings).map_err(|error| ValidationError::new("", error.to_string()))?;
    Source::new("test", settings)
}

fn build_test_source(settings: &str) -> Source {
    try_build_source(settings).unwrap()
}

/// An owned HTTP request.
#[derive(Clone, Debug)]
struct TestRequest {
    headers: HeaderMap,
    body: Bytes,
    query: String,
}

impl TestRequest {
    fn new(headers: &[(&str, &str)], body: impl AsRef<[u8]>) -> TestRequest {
        let body = Bytes::copy_from_slice(body.as_ref());
        let request = TestRequest { headers: HeaderMap::new(), body, query: String::new() };
        headers.iter().fold(request, |request, (name, value)| request.with_header(name, value))
    }

    fn from_signed_body(
        source: &Source,
        headers: &[(&str, &str)],
        body: impl AsRef<[u8]>,
    ) -> TestRequest {
        let mut stored = Headers::default();
        headers.iter().for_each(|(name, value)| stored.push(name, value));
        TestRequest::from_body_signed_at(
            source,
            (stored, Bytes::copy_from_slice(body.as_ref())),
            NOW,
        )
    }

    fn from_body_signed_at(
        source: &Source,
        (headers, body): (Headers, Bytes),
        seconds: i64,
    ) -> TestRequest {
        let SignedWebhook { headers, body, query } =
            source.sign_request(body, &headers, URL, to_timestamp(seconds)).unwrap();
        TestRequest { headers, body, query: query.unwrap_or_default() }
    }

    fn with_header(mut self, name: &str, value: &str) -> TestRequest {
        self.headers.insert(name.parse::<http::HeaderName>().unwrap(), value.parse().unwrap());
        self
    }

    fn as_request(&self) -> Request<'_> {
        let TestRequest { headers, body, query } = self;
        Request { method: &Method::POST, query, headers, body }
    }

    fn submit_to_source(&self, source: &Source) -> Result<ReceivedEvents, VerificationError> {
        source.receive_request(&self.as_request(), &SigningKeys::default(), to_timestamp(NOW))
    }

    fn receive_events(&self, source: &Source) -> Vec<Event> {
        self.submit_to_source(source).unwrap_or_else(|error| panic!("{error}: {self:?}")).events
    }

    fn receive_event(&self, source: &Source) -> Event {
        let [event] = self.receive_events(source).try_into().unwrap();
        event
    }
}

fn as_utf8(bytes: &[u8]) -> &str {
    std::str::from_utf8(bytes).unwrap()
}

/// Settings that every preset accepts: the secret is at once text, hex and base64.
fn format_preset_settings(provider: &str) -> String {
    format!(
        "provider = '{provider}'\nsecret = '{SECRET}'\npublic_url = '{URL}'\napp_key = '1042'\n\
         verify_token = 'chosen-verify-token'\n"
    )
}

fn build_preset_source(provider: &str) -> Source {
    build_test_source(&format_preset_settings(provider))
}

/// A source for each preset whose secret is shared.
fn build_shared_secret_sources() -> Vec<Source> {
    let public = ["discord", "paygate", "sendgrid", "standard_webhooks_v2a"];
    let names = Preset::list_names().filter(|name| !public.contains(name));
    let settings = |name| toml::from_str(&format_preset_settings(name)).unwrap();
    names.map(|name| Source::new(name, settings(name)).unwrap()).collect()
}

/// Whether the rules would treat `second` as a duplicate of `first`.
fn is_duplicate(first: &Event, second: &Event) -> bool {
    first.id == second.id || (first.guard.is_some() && first.guard == second.guard)
}

fn build_sample_request(source: &Source, ids: &[u64], retried: bool) -> TestRequest {
    let events: Vec<_> =
        ids.iter().map(|&id| SampleEvent { id, object: 1, time: to_timestamp(NOW - 60) }).collect();
    let request = source.get_sample_template().build_request(&events, retried);
    TestRequest::from_body_signed_at(source, request, NOW - i64::from(!retried) * 30)
}

fn compute_hmac(algorithm: hmac::Algorithm, key: &[u8], message: &str) -> Vec<u8> {
    hmac::sign(&hmac::Key::new(algorithm, key), message.as_bytes()).as_ref().to_vec()
}
