use anyhow::{bail, ensure};
use serde_json::{Value, json};

use super::clock::DAY;
use super::gateway::{GatewayState, GatewayTimer, generate_id};
use super::ledger::OrderBalanceChange;
use super::request::CreateOrderBody;
use super::response::{GatewayResponse, GatewayResult};
use super::script::{OrderScript, ScriptAction};

/// Charged once in addition to the amount, and not refunded if the withdrawal expires.
pub const FEE_MINOR: i64 = 1000;
const FILLS_MAX: u32 = 7;

pub struct Withdrawal {
    id: String,
    pub order: CreateOrderBody,
    status: &'static str,
    version: u32,
    fills: u32,
    filled: i64,
    refunded: i64,
}

pub fn build_insufficient_balance_error() -> GatewayResponse {
    GatewayResponse::new_rejection(
        402,
        "insufficient_balance",
        "available_minor is below the amount plus the fee",
    )
}

impl GatewayState {
    pub fn create_withdrawal(&mut self, body: &[u8]) -> GatewayResult {
        let order = CreateOrderBody::from_body(body)?;
        if order.recipient.is_none() {
            return Err(GatewayResponse::new_rejection(
                422,
                "recipient_required",
                "give recipient{}",
            ));
        }
        let total = order.amount_minor + FEE_MINOR;
        if self.balance.available < total {
            return Err(build_insufficient_balance_error());
        }
        self.balance.available -= total;
        self.balance.reserved += total;
        let id = generate_id("wdr");
        self.begin_script(
            &id,
            &order,
            OrderScript::generate_for_withdrawal,
            OrderScript::with_single_fill,
        );
        self.schedule_timer(DAY, GatewayTimer::ApplyAction(id.clone(), ScriptAction::Expire));
        let withdrawal = Withdrawal {
            id: id.clone(),
            order,
            status: "processing",
            version: 1,
            fills: 0,
            filled: 0,
            refunded: 0,
        };
        let response = GatewayResponse::from_json(201, &withdrawal.to_json());
        self.withdrawals.insert(id, withdrawal);
        Ok(response)
    }
}

impl Withdrawal {
    pub fn apply_action(
        &mut self,
        gateway: &mut GatewayState,
        action: ScriptAction,
    ) -> anyhow::Result<()> {
        ensure!(!self.is_terminal(), "the withdrawal is already {}", self.status);
        match action {
            ScriptAction::Fill { parts: 0 } => bail!("parts must be 1 or more"),
            ScriptAction::Fill { parts } => self.apply_fill(gateway, parts.into()),
            ScriptAction::Expire => {
                self.refunded = self.get_remaining_minor();
                gateway.balance.reserved -= self.refunded;
                gateway.balance.available += self.refunded;
                self.close_order(gateway, "expired");
            }
            action => bail!("{action:?} cannot happen to a withdrawal"),
        }
        Ok(())
    }

    fn apply_fill(&mut self, gateway: &mut GatewayState, parts: i64) {
        self.fills += 1;
        let parts = if self.fills == FILLS_MAX { 1 } else { parts };
        let amount = (self.get_remaining_minor() / parts).max(1);
        self.filled += amount;
        self.version += 1;
        gateway.balance.reserved -= amount;
        let settled_at = gateway.clock.format_time(gateway.clock.get_time());
        let mut object = self.to_json();
        object["fill"] = json!({"leg_ref": generate_id("leg"), "amount_minor": amount, "settled_at": settled_at});
        gateway.emit_event("withdrawal.filled", object);
        if self.get_remaining_minor() == 0 {
            self.close_order(gateway, "settled");
        }
    }

    fn close_order(&mut self, gateway: &mut GatewayState, status: &'static str) {
        self.status = status;
        // Skip one version, because a receiver must not rely on consecutive versions.
        self.version += 2;
        gateway.balance.reserved -= FEE_MINOR;
        gateway.emit_event(&format!("withdrawal.{status}"), self.to_json());
    }

    fn get_remaining_minor(&self) -> i64 {
        self.order.amount_minor - self.filled
    }

    pub fn is_terminal(&self) -> bool {
        self.status != "processing"
    }

    pub fn get_balance_change(&self) -> OrderBalanceChange {
        let debited_minor = self.order.amount_minor - self.refunded;
        OrderBalanceChange { to_user: -debited_minor, to_merchant: -debited_minor - FEE_MINOR }
    }

    pub fn to_json(&self) -> Value {
        json!({
            "id": self.id,
            "status": self.status,
            "version": self.version,
            "is_terminal": self.is_terminal(),
            "merchant_reference": self.order.merchant_reference,
            "end_user_ref": self.order.end_user_ref,
            "currency": "THB",
            "amount_minor": self.order.amount_minor,
            "fee_total_minor": FEE_MINOR,
            "amount_total_minor": self.order.amount_minor + FEE_MINOR,
            "filled_minor": self.filled,
            "remaining_minor": self.get_remaining_minor(),
            "refunded_minor": self.refunded,
        })
    }
}
