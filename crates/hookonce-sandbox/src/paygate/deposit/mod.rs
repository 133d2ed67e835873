//! A deposit, and the merchant API calls that create and update it.

mod lifecycle;
mod snapshot;

use serde::Serialize;
use serde_json::{Value, json};

use super::clock::{MINUTE, Millis, SECOND};
use super::gateway::{GatewayState, GatewayTimer, generate_id};
use super::ledger::OrderBalanceChange;
use super::request::{CreateOrderBody, GatewayBankAccount};
use super::response::{GatewayResponse, GatewayResult};
use super::script::OrderScript;

const FEE_PER_THOUSAND: i64 = 15;
const LIQUIDITY_SEARCH_TIMEOUT: Millis = 10 * MINUTE;
const VERDICT_SECONDS: u32 = 2;

pub struct Deposit {
    id: String,
    pub order: CreateOrderBody,
    script: OrderScript,
    sender: GatewayBankAccount,
    sender_id: Option<String>,
    pub slip_token: String,
    status: DepositStatus,
    version: u32,
    pub is_terminal: bool,
    legs: Vec<Value>,
    /// While the deposit is waiting, the end of the search for legs.
    expires_at: Millis,
    late_slip_accepted_until: Option<Millis>,
    cancel_reason: Option<&'static str>,
    review_reason: Option<&'static str>,
    transferred: i64,
    claim_id: Option<String>,
    cleared: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum DepositStatus {
    AwaitingLiquidity,
    Matched,
    SlipReceived,
    SlipRejected,
    UnderReview,
    Settled,
    Expired,
    Canceled,
    Reversed,
}
use DepositStatus::*;

pub fn calculate_fee(received_minor: i64) -> i64 {
    received_minor * FEE_PER_THOUSAND / 1000
}

impl GatewayState {
    pub fn create_deposit(&mut self, body: &[u8]) -> GatewayResult {
        let order = CreateOrderBody::from_body(body)?;
        let sender = self.resolve_sender(&order)?;
        if order.amount_minor % 100 != 0 {
            return Err(GatewayResponse::new_rejection(
                422,
                "amount_not_supported",
                "order whole baht, no satang",
            ));
        }
        let id = generate_id("dep");
        let mut deposit = Deposit {
            id: id.clone(),
            script: self.begin_script(
                &id,
                &order,
                OrderScript::generate_for_deposit,
                OrderScript::default,
            ),
            sender,
            sender_id: order.sender_id.clone(),
            order,
            slip_token: generate_id("slt"),
            status: AwaitingLiquidity,
            version: 1,
            is_terminal: false,
            legs: Vec::new(),
            expires_at: 0,
            late_slip_accepted_until: None,
            cancel_reason: None,
            review_reason: None,
            transferred: 0,
            claim_id: None,
            cleared: false,
        };
        let status = if deposit.script.waiting {
            deposit.schedule_expiry(self, LIQUIDITY_SEARCH_TIMEOUT);
            202
        } else {
            deposit.create_legs(self);
            201
        };
        let response = deposit.to_response(self, status);
        self.deposits.insert(id, deposit);
        Ok(response)
    }

    fn resolve_sender(
        &self,
        order: &CreateOrderBody,
    ) -> Result<GatewayBankAccount, GatewayResponse> {
        let Some(sender_id) = &order.sender_id else {
            let missing = || {
                GatewayResponse::new_rejection(422, "sender_required", "give sender_id or sender{}")
            };
            return order.sender.clone().ok_or_else(missing);
        };
        let mut known_senders = self.senders.get(&order.end_user_ref).into_iter().flatten();
        let found =
            known_senders.find(|(id, _)| id == sender_id).map(|(_, account)| account.clone());
        found.ok_or_else(|| {
            GatewayResponse::new_rejection(422, "sender_not_found", "not this user's sender_id")
        })
    }
}

impl Deposit {
    pub fn cancel_for_merchant(&mut self, gateway: &mut GatewayState) -> GatewayResult {
        match self.status {
            AwaitingLiquidity | Matched | SlipRejected => {
                self.mark_canceled(gateway, "merchant_canceled")
            }
            Canceled => {}
            _ => {
                return Err(GatewayResponse::new_rejection(
                    409,
                    "deposit_not_cancelable",
                    "it is too late",
                ));
            }
        }
        Ok(self.to_response(gateway, 200))
    }

    pub fn accept_slip(
        &mut self,
        gateway: &mut GatewayState,
        fingerprint: String,
    ) -> GatewayResult {
        if self.is_terminal {
            return Err(GatewayResponse::new_rejection(
                410,
                "deposit_closed",
                "this deposit takes no more slips",
            ));
        }
        if !self.can_accept_slips() {
            return Err(GatewayResponse::new_rejection(
                409,
                "deposit_not_matched",
                "there is nothing to pay yet",
            ));
        }
        self.transition_to(gateway, SlipReceived);
        let body = json!({"deposit_id": self.id, "status": self.status, "evidence_fingerprint": fingerprint});
        let deposit = self.id.clone();
        let verdict = self.script.verdicts.pop_front();
        let delay = Millis::from(self.script.verdict_seconds.unwrap_or(VERDICT_SECONDS)) * SECOND;
        gateway.schedule_timer(delay, GatewayTimer::VerifySlip { deposit, verdict, fingerprint });
        Ok(GatewayResponse::from_json(202, &body))
    }

    fn get_received_minor(&self) -> i64 {
        self.transferred.min(self.order.amount_minor)
    }

    fn get_credited_minor(&self) -> i64 {
        self.get_received_minor() - calculate_fee(self.get_received_minor())
    }

    pub fn get_balance_change(&self) -> OrderBalanceChange {
        match self.status {
            Settled => OrderBalanceChange {
                to_user: self.get_received_minor(),
                to_merchant: self.get_credited_minor(),
            },
            _ => OrderBalanceChange::default(),
        }
    }
}
