//! An order, parsed from a response or a webhook of the gateway.

use hookonce_expr::json::{self, Json, JsonRef};

use super::ApiSettings;
use crate::event::POLLED_ID_PREFIX;

/// An order's id, status and version.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OrderStatus {
    pub id: String,
    pub status: String,
    /// 0 if it has none.
    pub version: i64,
    pub is_terminal: bool,
}

/// An order parsed from a response. It may contain a QR payload, so it does not implement `Debug`.
pub struct FetchedOrder {
    pub order_status: OrderStatus,
    pub reference: Option<String>,
    pub slip_token: Option<String>,
    json: Vec<u8>,
}

impl OrderStatus {
    pub fn from_webhook(body: &[u8]) -> Option<OrderStatus> {
        OrderStatus::from_json(
            Json::from_bytes(body).ok()?.get_root().get_member("data")?.get_member("object")?,
        )
    }

    fn from_json(object: JsonRef) -> Option<OrderStatus> {
        let text = |name| get_text_at_path(object, name);
        Some(OrderStatus {
            id: text("id").or_else(|| text("deposit_id"))?,
            status: text("status").unwrap_or_default(),
            version: text("version").and_then(|version| version.parse().ok()).unwrap_or(0),
            is_terminal: text("is_terminal").is_some_and(|flag| flag == "true"),
        })
    }
}

impl FetchedOrder {
    pub fn from_response(response: &[u8], settings: &ApiSettings) -> Option<FetchedOrder> {
        let json = settings.order.evaluate_on_response(response).ok()?;
        let parsed = Json::from_bytes(&json).ok()?;
        let order = parsed.get_root();
        Some(FetchedOrder {
            order_status: OrderStatus::from_json(order)?,
            reference: find_reference(order, settings),
            slip_token: get_text_at_path(order, &settings.slip_token_field),
            json,
        })
    }

    /// Routes find their rows by the reference, which a response may omit.
    pub fn add_reference(&mut self, reference: &str, settings: &ApiSettings) {
        let mut field = b",".to_vec();
        json::write_string(&mut field, &settings.reference_fields[0]);
        field.push(b':');
        json::write_string(&mut field, reference);
        let end = self.json.len() - 1;
        self.json.splice(end..end, field);
    }

    /// Builds the equivalent webhook body.
    pub fn to_webhook_body(&self, kind: &str) -> Vec<u8> {
        let OrderStatus { id, version, status, .. } = &self.order_status;
        let mut body = br#"{"id":"#.to_vec();
        json::write_string(&mut body, &format!("{POLLED_ID_PREFIX}{id}:{version}"));
        body.extend(br#","type":"#);
        json::write_string(&mut body, &format!("{kind}.{status}"));
        [&body, &br#","data":{"object":"#[..], &self.json, b"}}"].concat()
    }
}

pub fn find_reference_in_webhook(body: &[u8], settings: &ApiSettings) -> Option<String> {
    find_reference(
        Json::from_bytes(body).ok()?.get_root().get_member("data")?.get_member("object")?,
        settings,
    )
}

fn find_reference(order: JsonRef, settings: &ApiSettings) -> Option<String> {
    settings.reference_fields.iter().find_map(|name| get_text_at_path(order, name))
}

/// `path` is a dot-separated list of member names.
fn get_text_at_path(object: JsonRef, path: &str) -> Option<String> {
    let value = path
        .split('.')
        .try_fold(object, JsonRef::get_member)
        .filter(|member| member.as_raw_text() != "null")?;
    Some(value.as_str().map_or_else(|| value.as_raw_text().to_owned(), Into::into))
}

#[test]
fn fetched_order_with_deposit_id_round_trips_as_a_webhook() {
    let response = br#" {"deposit_id":"dep_\"1","status":"expired","version":4,"fee":0.10}"#;
    let fetched = FetchedOrder::from_response(response, &ApiSettings::default()).unwrap();
    let webhook = fetched.to_webhook_body("deposit");
    assert!(webhook.starts_with(br#"{"id":"poll:dep_\"1:4","type":"deposit.expired","#));
    assert!(webhook.ends_with(br#""fee":0.10}}}"#));
    assert_eq!(OrderStatus::from_webhook(&webhook).unwrap(), fetched.order_status);
    assert!(!fetched.order_status.is_terminal);
}
