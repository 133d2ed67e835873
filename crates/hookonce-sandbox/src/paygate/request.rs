//! The bodies of the two create calls.

use serde::Deserialize;
use serde_json::{Value, json};

use super::banks;
use super::response::GatewayResponse;

/// One billion baht, which keeps every sum far inside 64 bits.
pub const AMOUNT_MINOR_MAX: i64 = 100_000_000_000;

#[derive(Debug, Deserialize)]
pub struct CreateOrderBody {
    pub amount_minor: i64,
    currency: String,
    #[serde(default)]
    pub merchant_reference: String,
    pub end_user_ref: String,
    pub sender_id: Option<String>,
    pub sender: Option<GatewayBankAccount>,
    pub recipient: Option<GatewayBankAccount>,
    pub client: Option<Value>,
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
pub struct GatewayBankAccount {
    bank_code: String,
    account_number: String,
    account_name_th: String,
}

impl CreateOrderBody {
    pub fn from_body(body: &[u8]) -> Result<Self, GatewayResponse> {
        let order: Self = serde_json::from_slice(body)
            .map_err(|error| GatewayResponse::new_rejection(400, "invalid_request", error))?;
        if order.currency != "THB" {
            return Err(GatewayResponse::new_rejection(
                422,
                "currency_not_supported",
                "the currency must be THB",
            ));
        }
        check_amount(order.amount_minor)?;
        order
            .sender
            .iter()
            .chain(&order.recipient)
            .try_for_each(GatewayBankAccount::check_fields)?;
        Ok(order)
    }
}

pub fn check_amount(amount_minor: i64) -> Result<(), GatewayResponse> {
    if (1..=AMOUNT_MINOR_MAX).contains(&amount_minor) {
        return Ok(());
    }
    let message = format!("amount_minor must be from 1 to {AMOUNT_MINOR_MAX}");
    Err(GatewayResponse::new_rejection(422, "amount_not_supported", message))
}

impl GatewayBankAccount {
    fn check_fields(&self) -> Result<(), GatewayResponse> {
        let digit_count = self.account_number.bytes().filter(u8::is_ascii_digit).count();
        let message = if !banks::is_known_code(&self.bank_code) {
            "bank_code is not one of GET /v1/pay/banks"
        } else if !(6..=20).contains(&digit_count) {
            "account_number must have 6 to 20 digits"
        } else if self.account_name_th.trim().is_empty() {
            "account_name_th is empty"
        } else {
            return Ok(());
        };
        Err(GatewayResponse::new_rejection(422, "invalid_account", message))
    }

    pub fn to_masked_json(&self, sender_id: Option<&str>) -> Value {
        let digits: String = self.account_number.chars().filter(char::is_ascii_digit).collect();
        let (masked, visible) = digits.split_at(digits.len().saturating_sub(4));
        json!({
            "sender_id": sender_id,
            "bank_code": self.bank_code,
            "account_masked": "x".repeat(masked.len()) + visible,
            "account_name_th": self.account_name_th,
        })
    }
}
