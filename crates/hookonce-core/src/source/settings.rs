//! The schema of `[sources.x]` tables. Preset files use the same schema.

use std::collections::BTreeMap;

use hookonce_expr::{Expr, ResponseExpression};
use schemars::JsonSchema;
use serde::Deserialize;

use super::OneOrMany;
use crate::paygate::ApiSettings;
use crate::setting_values::{Period, Secret, Secrets};

/// One webhook source. Settings here override those of the provider's preset.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SourceSettings {
    /// The preset to start from. `hookonce providers` lists them.
    pub provider: Option<String>,
    /// The signing secret, token or public key. While rotating, a list with the newest first.
    pub secret: Option<Secrets>,
    /// The previous name of this source, whose stored state it inherits.
    pub renamed_from: Option<String>,
    /// The URL registered with a sender that signs it.
    pub public_url: Option<String>,
    /// The token that you chose for Meta's subscription handshake.
    pub verify_token: Option<Secret>,
    /// Fills `{app_key}` in what is signed (Lazada).
    pub app_key: Option<String>,
    /// Fills `{endpoint_id}` in what is signed (Standard Webhooks `v2a`).
    pub endpoint_id: Option<String>,
    /// The base URL of the provider's API.
    pub api_url: Option<String>,
    /// The key for calls to the provider's API.
    pub api_key: Option<Secret>,
    /// The secret that signs calls to the provider's API.
    pub api_secret: Option<Secret>,
    /// How calls to the payment gateway are made.
    #[serde(default, deserialize_with = "ApiSettings::deserialize_validated")]
    #[schemars(with = "Option<ApiSettings>")]
    pub api: ApiSettings,
    /// Whether an order's ownership is confirmed before its events have effects. Default: on if `order`
    /// is set.
    pub confirm_orders: Option<bool>,

    /// How requests are signed. If several schemes are listed, one must verify.
    pub signature: Option<OneOrMany<SignatureSettings>>,
    /// Maximum difference between a signed timestamp and the local clock, in either direction. Default:
    /// 5 minutes.
    pub tolerance: Option<Period>,
    /// Where the sender publishes its signing keys. May start with `{api_url}`.
    pub keys_url: Option<String>,
    /// The keys in the response of `keys_url`, each with `kid` and `x`. Default: `answer.keys`.
    pub keys_list: Option<ResponseExpression>,
    /// The encoding of `x`. Default: `base64url`.
    pub keys_encoding: Option<Encoding>,
    /// Minimum interval between key fetches triggered by unknown key ids. Default: 5 seconds.
    pub keys_pause: Option<Period>,
    /// A condition that matches an event which announces new signing keys.
    pub keys_change: Option<Expr>,
    /// Other names under which a header may arrive: `other-name = "usual-name"`.
    pub header_aliases: Option<BTreeMap<String, String>>,
    /// A request that verifies the endpoint and is not an event.
    pub handshake: Option<HandshakeSettings>,
    /// The response to a stored request. Default: 200 with no body.
    pub ack: Option<AckSettings>,

    /// The path to a batch's events, such as `request.events`.
    pub split: Option<OneOrMany<String>>,
    /// The field in which a form carries the event as JSON.
    pub form_field: Option<String>,
    /// The dedupe key within the source. A list combines several values.
    pub id: Option<Expr>,
    /// A condition that matches an event whose `id` two distinct events can share. Its second copy is
    /// quarantined.
    pub id_doubt: Option<Expr>,
    /// What a retry leaves unchanged, or `null` where a retry keeps its `id`. An event with a new
    /// `id` and a known `retry_key` is quarantined.
    pub retry_key: Option<Expr>,
    /// How long the sender retries. After it, a known `retry_key` is a new event. Default: no limit.
    pub retry_window: Option<Period>,
    /// A header that must equal the event's `id`, or the request is rejected.
    pub id_header: Option<String>,
    /// Whether previously received signed content is a duplicate, regardless of its id. Default: on if
    /// the signature omits the id or part of the body.
    pub guard: Option<bool>,
    /// The key that replaces the signed content's digest, for senders that sign each retry again. Use
    /// only signed fields.
    pub guard_by: Option<Expr>,
    /// A value that distinguishes two events with the same signed content.
    pub guard_with: Option<Expr>,
    /// A condition that the signed content is consistent with `guard_with`. If it is false, content
    /// that was received before with another value is quarantined.
    pub guard_check: Option<Expr>,
    /// How long after the first receipt of signed content `guard_with` can still identify a new event.
    /// A later event is quarantined.
    pub guard_within: Option<Period>,
    /// A condition that matches an event to quarantine if its signed content was received before under
    /// another id.
    pub guard_doubt: Option<Expr>,
    /// The event's type.
    #[serde(rename = "type")]
    pub event_type: Option<Expr>,
    /// When the event happened.
    pub time: Option<Expr>,
    /// The kind of object that the event is about.
    pub kind: Option<Expr>,
    /// The id of the object that the event is about.
    pub object: Option<Expr>,
    /// The object's version: a number, a time, or a list compared left to right.
    pub version: Option<Expr>,
    /// Whether two events of one object never share a version, so that an equal one is stale.
    pub unique_versions: Option<bool>,
    /// The order to confirm, as `[kind, id]`, or `null` for an event that concerns none.
    pub order: Option<Expr>,
    /// Conditions that an event must satisfy, or it is quarantined.
    pub check: Option<OneOrMany<Expr>>,
    /// Names of fields and headers whose values are blanked. They add to the preset's.
    pub redact: Option<OneOrMany<String>>,
    /// How an author withdraws content.
    pub unsend: Option<UnsendSettings>,
}

/// One signature scheme.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SignatureSettings {
    /// Default: `hmac-sha256`.
    #[serde(default)]
    pub algorithm: Algorithm,
    /// The header that holds the signature.
    pub header: Option<String>,
    /// The field of each event that holds the signature, such as `signature.value`. An alternative to
    /// `header`.
    pub field: Option<String>,
    /// The format of the value, such as `t={timestamp},v1={signature}`. Default: `{signature}`.
    pub format: Option<String>,
    /// The separator between several signatures, if `format` does not contain it.
    pub separator: Option<String>,
    /// What is signed, such as `{timestamp}.{body}`. Default: `{body}`.
    pub signed: Option<String>,
    /// The encoding of the signature. Default: `hex`.
    pub encoding: Option<Encoding>,
    /// The encoding of the key in `secret`. Default: `text`.
    pub key: Option<Encoding>,
    /// The required prefix of `secret`. It is removed before the key is decoded.
    pub key_prefix: Option<OneOrMany<String>>,
    /// The header that holds the signed time, where `format` does not.
    pub timestamp_header: Option<String>,
    /// The field that holds the signed time. An alternative to `timestamp_header`.
    pub timestamp_field: Option<String>,
    /// Whether the signed time counts milliseconds, not seconds.
    #[serde(default)]
    pub milliseconds: bool,
    /// Whether the signed time is an RFC 3339 timestamp, such as `2027-01-01T00:00:00Z`.
    #[serde(default)]
    pub rfc3339: bool,
    /// Whether the signature is only generated, for a handler that reads it, and never accepted.
    #[serde(default)]
    pub send_only: bool,
    /// Fixed headers that are sent with the signature.
    #[serde(default)]
    pub send_with: BTreeMap<String, String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Algorithm {
    #[default]
    HmacSha256,
    HmacSha1,
    HmacSha512,
    /// A plain hash of the secret followed by what is signed.
    Sha256,
    /// The field is a JSON Web Token signed with HS256, and its claims are the event.
    JwtHs256,
    Ed25519,
    /// Ed25519 over the SHA-256 of what is signed.
    Ed25519Sha256,
    EcdsaP256,
    /// The secret itself is sent.
    Token,
}

impl Algorithm {
    pub fn has_public_key(self) -> bool {
        matches!(self, Algorithm::Ed25519 | Algorithm::Ed25519Sha256 | Algorithm::EcdsaP256)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Encoding {
    Text,
    Hex,
    Base64,
    Base64url,
    /// Text in which `&amp;`, `&lt;`, `&gt;`, `&quot;` and `&#039;` stand for their characters.
    Html,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct HandshakeSettings {
    /// A condition that matches the handshake request.
    pub when: Option<Expr>,
    /// The response body: text is sent unchanged, any other value as JSON. Default: the `ack` response.
    pub reply: Option<Expr>,
    /// Whether the sender leaves its handshake unsigned.
    #[serde(default)]
    pub unsigned: bool,
    /// A built-in response that needs the secret, and so cannot be expressed as `reply`.
    pub builtin: Option<BuiltinHandshake>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "Builtin")]
pub enum BuiltinHandshake {
    Meta,
    Slack,
    StandardWebhooks,
    Zoom,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AckSettings {
    /// From 200 to 299.
    pub status: Option<u16>,
    pub content_type: Option<String>,
    pub body: Option<String>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct UnsendSettings {
    /// The id of the content that an event carries.
    pub carries: Expr,
    /// The id of the content that an event withdraws.
    pub withdraws: Expr,
    /// The names of the fields that are blanked when content is withdrawn.
    pub erase: Vec<String>,
    /// The members that keep their values where an erased field is an object.
    #[serde(default)]
    pub keep: Vec<String>,
}

impl SourceSettings {
    /// Fills what is not set from `preset`.
    pub(super) fn merge_with_preset(mut self, preset: SourceSettings) -> SourceSettings {
        macro_rules! inherit {
            ($($field:ident)*) => { $(self.$field = self.$field.or(preset.$field);)* };
        }
        inherit!(keys_url keys_list keys_encoding keys_pause keys_change);
        inherit!(signature tolerance header_aliases handshake ack split);
        // These describe the limits of the preset's `id`, so they do not apply to another one.
        if self.id.is_none() {
            inherit!(id_doubt retry_key);
        }
        inherit!(retry_window guard_check);
        inherit!(form_field id id_header guard guard_with event_type time kind object version);
        inherit!(guard_by guard_within guard_doubt unique_versions order check unsend);
        // Merge both `redact` lists, so that adding a field does not expose those that the preset
        // redacts.
        let redacted_names =
            [preset.redact, self.redact].into_iter().flatten().flat_map(|names| names.0);
        let mut redacted_names: Vec<_> = redacted_names.collect();
        let slip_token = self.api.get_slip_token_name().into();
        if self.order.is_some() && !redacted_names.contains(&slip_token) {
            redacted_names.push(slip_token);
        }
        self.redact = Some(OneOrMany(redacted_names));
        self
    }
}
