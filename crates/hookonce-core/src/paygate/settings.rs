use std::collections::BTreeMap;

use hookonce_expr::ResponseExpression;
use http::{HeaderName, HeaderValue};
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, de};

use super::{API_VERSION, SignedLines};
use crate::setting_values::Period;
use crate::source::Encoding;

/// The gateway treats an idempotency key older than this as new, and makes a second order.
const KEY_TTL_MAX: Period = Period::from_days(7);
const REQUIRED_FIELDS: [&str; 8] =
    ["id", "deposit_id", "type", "data", "object", "status", "version", "merchant_reference"];

/// How the gateway's API is called: the details that its guide does not specify, and the timeouts.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ApiSettings {
    /// The `PG-Version` header.
    pub version: String,
    /// The lines that `PG-Signature` covers: literal text, and `{method}`, `{path}`, `{query}`,
    /// `{timestamp}`, `{nonce}`, `{version}`, `{idempotency_key}` and `{body_sha256}`.
    #[schemars(with = "Vec<String>")]
    pub signed_lines: SignedLines,
    /// The encoding of `{body_sha256}`.
    pub digest_encoding: Encoding,
    /// The encoding of the key in `api_secret`.
    pub secret_encoding: Encoding,
    /// The template of the `PG-Signature` value, with the placeholder `{signature}`.
    pub signature_format: String,
    /// The encoding of the signature.
    pub signature_encoding: Encoding,
    /// The header that carries the signed timestamp.
    pub timestamp_header: String,
    /// Whether the timestamp is in milliseconds instead of seconds.
    pub milliseconds: bool,
    /// The header that carries the nonce.
    pub nonce_header: String,
    /// The collection path of deposits. One deposit is at this path followed by its id.
    pub deposits_path: String,
    /// The collection path of withdrawals. One withdrawal is at this path followed by its id.
    pub withdrawals_path: String,
    /// The path for creating a deposit. Default: `deposits_path`.
    pub new_deposit_path: Option<String>,
    /// The path for creating a withdrawal. Default: `withdrawals_path`.
    pub new_withdrawal_path: Option<String>,
    /// The collection path for each other kind that the source's `order` yields, such as `refund`. One
    /// order is at that path followed by its id. These orders are confirmed, but not polled.
    pub other_order_paths: BTreeMap<String, String>,
    /// Extracts the order from a response.
    pub order: ResponseExpression,
    /// The fields of a call or an order that may contain your reference. The first one present is used.
    pub reference_fields: Vec<String>,
    /// The HTTP statuses that mean that the order was not found.
    pub unknown_order: Vec<u16>,
    /// The field of a deposit that contains its slip token, such as `upload.token`. The token is never
    /// stored.
    pub slip_token_field: String,
    /// The header that carries the slip token. In `Authorization` it is a bearer token that replaces
    /// `api_key`.
    pub slip_token_header: String,
    /// Extracts the list of test vectors from a response.
    pub test_vectors: ResponseExpression,
    /// Whether the gateway caches a 429 or 503 under its idempotency key, and such a call has created no
    /// order.
    pub remembers_failures: bool,
    /// How long `/out` retries before it responds that the outcome is unknown.
    pub wait: Period,
    /// How long the gateway retains an idempotency key. At most 7 days.
    pub key_life: Period,
    /// How long an open order may go without an update before it is polled.
    pub poll_after: Period,
}

/// The API paths of one kind of order.
#[derive(Clone, Copy)]
pub struct OrderPaths<'a> {
    pub kind: &'a str,
    /// An order is at this path followed by its id.
    pub collection_path: &'a str,
    /// The path for creating an order.
    pub create_path: &'a str,
}

impl Default for ApiSettings {
    fn default() -> Self {
        Self {
            version: API_VERSION.into(),
            signed_lines: SignedLines::default(),
            digest_encoding: Encoding::Hex,
            secret_encoding: Encoding::Text,
            signature_format: "v1={signature}".into(),
            signature_encoding: Encoding::Hex,
            timestamp_header: "PG-Timestamp".into(),
            milliseconds: false,
            nonce_header: "PG-Nonce".into(),
            deposits_path: "/v1/pay/deposits".into(),
            withdrawals_path: "/v1/pay/withdrawals".into(),
            new_deposit_path: None,
            new_withdrawal_path: None,
            other_order_paths: BTreeMap::new(),
            order: ResponseExpression::from_default_text("answer"),
            reference_fields: vec!["merchant_reference".into()],
            unknown_order: vec![404],
            slip_token_field: "slip_token".into(),
            slip_token_header: "Authorization".into(),
            test_vectors: ResponseExpression::from_default_text("answer.data"),
            remembers_failures: false,
            wait: Period::from_seconds(20),
            key_life: KEY_TTL_MAX,
            poll_after: Period::from_seconds(300),
        }
    }
}

impl ApiSettings {
    pub fn list_order_paths(&self) -> [OrderPaths<'_>; 2] {
        [
            ("deposit", &self.deposits_path, &self.new_deposit_path),
            ("withdrawal", &self.withdrawals_path, &self.new_withdrawal_path),
        ]
        .map(|(kind, collection_path, create_path)| OrderPaths {
            kind,
            collection_path,
            create_path: create_path.as_ref().unwrap_or(collection_path),
        })
    }

    /// Whether orders of `kind` have the lifecycle that polling relies on.
    pub fn is_polled_kind(&self, kind: &str) -> bool {
        self.list_order_paths().iter().any(|paths| paths.kind == kind)
    }

    /// The error states why an order of `kind` cannot be confirmed, and the remedy.
    pub fn find_order_paths(&self, kind: &str) -> Result<OrderPaths<'_>, String> {
        let other_paths = self.other_order_paths.iter().map(|(kind, path)| OrderPaths {
            kind,
            collection_path: path,
            create_path: path,
        });
        let mut all_paths = self.list_order_paths().into_iter().chain(other_paths);
        all_paths.find(|paths| paths.kind == kind).ok_or_else(|| {
            format!(
                "no API path is set for orders of kind `{kind}`, so they cannot be confirmed; add `{kind}` to `api.other_order_paths`, or change `order`"
            )
        })
    }

    /// The name that is redacted, at any depth.
    pub fn get_slip_token_name(&self) -> &str {
        self.slip_token_field.rsplit('.').next().unwrap_or_default()
    }

    /// How long a key is used: 99% of `key_life`, which leaves a margin for clock skew.
    pub fn get_usable_key_ttl_ms(&self) -> i64 {
        self.key_life.as_millis() / 100 * 99
    }

    pub(crate) fn deserialize_validated<'de, D: Deserializer<'de>>(
        input: D,
    ) -> Result<Self, D::Error> {
        let settings = Self::deserialize(input)?;
        settings
            .find_validation_error()
            .map_or(Ok(settings), |message| Err(de::Error::custom(message)))
    }

    fn find_validation_error(&self) -> Option<&'static str> {
        let is_path = |path: &str| path.starts_with('/') && !path.ends_with('/');
        let is_header = |name: &&String| name.parse::<HeaderName>().is_ok();
        let is_text = |encoding| matches!(encoding, Encoding::Text | Encoding::Html);
        let can_mean_not_found = |status: &u16| matches!(status, 400 | 402..=407 | 409..=428);
        let headers = [&self.timestamp_header, &self.nonce_header, &self.slip_token_header];
        Some(
            if !self
                .list_order_paths()
                .iter()
                .all(|paths| is_path(paths.collection_path) && is_path(paths.create_path))
            {
                "write each path like \"/v1/pay/deposits\""
            } else if !self.other_order_paths.values().all(|path| is_path(path)) {
                "write each path in `other_order_paths` like \"/v1/pay/refunds\""
            } else if self.other_order_paths.keys().any(|kind| self.is_polled_kind(kind)) {
                "`other_order_paths` cannot have `deposit` or `withdrawal`; set `deposits_path` or `withdrawals_path`"
            } else if !headers.iter().all(is_header) {
                "write each header's name like \"PG-Nonce\""
            } else if !self.signature_format.contains("{signature}")
                || self.signature_format.parse::<HeaderValue>().is_err()
            {
                "write `signature_format` on one line, like \"v1={signature}\""
            } else if is_text(self.digest_encoding) || is_text(self.signature_encoding) {
                "`digest_encoding` and `signature_encoding` are hex, base64 or base64url"
            } else if self.reference_fields.is_empty() {
                "`reference_fields` needs a name: the reference is what tells two like orders apart"
            } else if self.slip_token_field.split('.').any(str::is_empty) {
                "write `slip_token_field` like \"slip_token\" or \"upload.token\""
            } else if REQUIRED_FIELDS.contains(&self.get_slip_token_name()) {
                "every field with the last name in `slip_token_field` is blanked, and orders need this one"
            } else if !self.unknown_order.iter().all(can_mean_not_found) {
                "`unknown_order` takes statuses from 400 to 428, but not 401 or 408, which say nothing of an order"
            } else if self.key_life.0 > KEY_TTL_MAX.0 {
                "`key_life` is at most 7 days: the gateway takes an older key for a new order"
            } else if [self.wait, self.key_life, self.poll_after]
                .iter()
                .any(|period| period.as_millis() < 100)
            {
                "`wait`, `key_life` and `poll_after` are at least 100ms"
            } else {
                return None;
            },
        )
    }
}
