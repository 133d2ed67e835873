//! A deposit's JSON representation in responses and webhooks.

use serde_json::{Value, json};

use super::DepositStatus::*;
use super::{Deposit, calculate_fee};
use crate::paygate::gateway::GatewayState;
use crate::paygate::response::GatewayResponse;

impl Deposit {
    /// `slip_token` is included only in responses to the merchant's API calls.
    pub fn to_response(&self, gateway: &GatewayState, status: u16) -> GatewayResponse {
        let mut snapshot = self.to_json(gateway);
        snapshot["slip_token"] = json!(self.slip_token);
        GatewayResponse::from_json(status, &snapshot)
    }

    pub fn to_json(&self, gateway: &GatewayState) -> Value {
        let ordered = self.order.amount_minor;
        let received = self.get_received_minor();
        let format_time = |time| gateway.clock.format_time(time);
        let matched = !self.legs.is_empty();
        let mut object = json!({
            "id": self.id,
            "deposit_id": self.id,
            "status": self.status,
            "version": self.version,
            "is_terminal": self.is_terminal,
            "merchant_reference": self.order.merchant_reference,
            "end_user_ref": self.order.end_user_ref,
            "currency": "THB",
            "amount_minor": ordered,
            "ordered_amount_minor": ordered,
            "transferred_amount_minor": self.transferred,
            "amount_received_minor": received,
            "fee_total_minor": calculate_fee(received),
            "fee_breakdown": [{"code": "deposit_fee", "amount_minor": calculate_fee(received)}],
            "credited_amount_minor": self.get_credited_minor(),
            "sender": self.sender.to_masked_json(self.sender_id.as_deref()),
            "legs": self.legs,
            "liquidity_source": if self.script.external { "external_gateway" } else { "internal" },
            "checkout_url": matched.then(|| format!("{}/checkout/{}", gateway.url, self.id)),
            "expires_at": matched.then(|| format_time(self.expires_at)),
            "late_slip_accepted_until": self.late_slip_accepted_until.map(format_time),
        });
        match self.status {
            AwaitingLiquidity => {
                let below = (ordered - 1) / 10_000 * 10_000;
                let nearby = [below, ordered / 10_000 * 10_000 + 10_000].into_iter();
                let suggested = Vec::from_iter(nearby.filter(|amount| *amount > 0));
                object["liquidity"] = json!({"suggested_amounts_minor": suggested});
                object["retry_after_seconds"] = json!(3);
            }
            SlipRejected => object["retryable"] = json!(true),
            UnderReview => object["review"] = json!({"reasons": [{"code": self.review_reason}]}),
            Canceled => object["cancel_reason_code"] = json!(self.cancel_reason),
            _ => {}
        }
        if let Some(claim_id) = &self.claim_id {
            let amount = self.transferred - received;
            object["overpayment"] = json!({"amount_minor": amount, "claim_id": claim_id});
        }
        object
    }
}
