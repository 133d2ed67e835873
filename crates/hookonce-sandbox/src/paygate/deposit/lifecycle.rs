//! A deposit's status transitions, caused by scripts, slip verdicts and deadlines.

use anyhow::{bail, ensure};
use serde_json::json;

use super::Deposit;
use super::DepositStatus::{self, *};
use crate::paygate::clock::{DAY, HOUR, Millis, SECOND};
use crate::paygate::gateway::{GatewayState, GatewayTimer, generate_id};
use crate::paygate::qr;
use crate::paygate::request::AMOUNT_MINOR_MAX;
use crate::paygate::script::{ScriptAction, SlipVerdict};

const EXPIRY_SECONDS: u32 = 900;
const CLEARING_DELAY: Millis = 72 * HOUR;

impl Deposit {
    pub fn apply_action(
        &mut self,
        gateway: &mut GatewayState,
        action: ScriptAction,
    ) -> anyhow::Result<()> {
        let is_open = !self.is_terminal;
        match (action, self.status) {
            (ScriptAction::Match, AwaitingLiquidity) => {
                self.create_legs(gateway);
                self.transition_to(gateway, Matched);
            }
            (ScriptAction::Cancel | ScriptAction::Expire, AwaitingLiquidity) => {
                self.mark_canceled(gateway, "no_liquidity_available");
            }
            (ScriptAction::Cancel, Matched | SlipRejected | UnderReview) if is_open => {
                self.mark_canceled(gateway, "canceled_by_staff");
            }
            (ScriptAction::Expire, Matched | SlipRejected) if is_open => self.mark_expired(gateway),
            (ScriptAction::ExpireIn { seconds }, Matched) => {
                self.schedule_expiry(gateway, Millis::from(seconds) * SECOND);
                self.transition_to(gateway, Matched);
            }
            (ScriptAction::Slip { verdict }, _) if self.can_accept_slips() => {
                self.transition_to(gateway, SlipReceived);
                self.apply_slip_verdict(gateway, Some(verdict), generate_id("slip"));
            }
            (ScriptAction::Settle { transferred_minor }, _) if self.can_accept_slips() => {
                let in_range =
                    transferred_minor.is_none_or(|amount| (1..=AMOUNT_MINOR_MAX).contains(&amount));
                ensure!(in_range, "transferred_minor must be from 1 to {AMOUNT_MINOR_MAX}");
                self.mark_settled(gateway, transferred_minor);
            }
            (ScriptAction::Reverse, Settled) => {
                let balance = &mut gateway.balance;
                let bucket = if self.cleared {
                    &mut balance.available
                } else {
                    &mut balance.pending_clearing
                };
                *bucket -= self.get_credited_minor();
                self.transition_to(gateway, Reversed);
            }
            (action, status) => bail!("{action:?} cannot happen to a deposit that is {status:?}"),
        }
        Ok(())
    }

    pub fn apply_slip_verdict(
        &mut self,
        gateway: &mut GatewayState,
        verdict: Option<SlipVerdict>,
        fingerprint: String,
    ) {
        if self.is_terminal {
            return;
        }
        let used = gateway.used_slips.contains(&fingerprint);
        match verdict.unwrap_or(if used { SlipVerdict::Duplicate } else { SlipVerdict::Good }) {
            SlipVerdict::Duplicate => self.start_review(gateway, "DUPLICATE_SLIP"),
            SlipVerdict::WrongName if self.order.sender_id.is_none() => {
                self.start_review(gateway, "SENDER_MISMATCH");
            }
            SlipVerdict::Unreadable => {
                self.transition_to(gateway, SlipRejected);
                self.enforce_deadlines(gateway);
            }
            SlipVerdict::Good | SlipVerdict::WrongName => {
                gateway.used_slips.insert(fingerprint);
                self.mark_settled(gateway, None);
            }
        }
    }

    /// Both deadlines are suspended while a slip is being verified or reviewed.
    pub fn enforce_deadlines(&mut self, gateway: &mut GatewayState) {
        let deadline = self.late_slip_accepted_until.unwrap_or(self.expires_at);
        if self.is_terminal || gateway.clock.get_time() < deadline {
            return;
        }
        match (self.status, self.late_slip_accepted_until) {
            (AwaitingLiquidity, _) => self.mark_canceled(gateway, "no_liquidity_available"),
            (Matched | SlipRejected, None) => self.mark_expired(gateway),
            (Expired | Canceled | SlipRejected, Some(_)) => {
                self.is_terminal = true;
                self.transition_to(
                    gateway,
                    if self.cancel_reason.is_some() { Canceled } else { Expired },
                );
            }
            _ => {}
        }
    }

    pub fn clear_funds(&mut self, gateway: &mut GatewayState) {
        if self.status != Settled {
            return;
        }
        self.cleared = true;
        gateway.balance.pending_clearing -= self.get_credited_minor();
        gateway.balance.available += self.get_credited_minor();
        let object = json!({
            "id": generate_id("btxn"), "status": "cleared", "version": 1, "is_terminal": true,
            "amount_minor": self.get_credited_minor(), "deposit_id": self.id,
            "merchant_reference": self.order.merchant_reference,
        });
        gateway.emit_event("balance.cleared", object);
    }

    pub(super) fn can_accept_slips(&self) -> bool {
        !self.is_terminal && self.status != AwaitingLiquidity
    }

    pub(super) fn create_legs(&mut self, gateway: &mut GatewayState) {
        let mut baht_left = self.order.amount_minor / 100;
        let count = i64::from(self.script.legs.unwrap_or(1)).clamp(1, baht_left);
        for legs_left in (1..=count).rev() {
            let baht = baht_left / legs_left;
            baht_left -= baht;
            let amount = baht * 100;
            let qr = qr::build_payload(baht * 100);
            self.legs.push(
                json!({"leg_ref": generate_id("leg"), "amount_minor": amount, "qr_payload": qr}),
            );
        }
        self.status = Matched;
        let seconds = self.script.expires_in_seconds.unwrap_or(EXPIRY_SECONDS);
        self.schedule_expiry(gateway, Millis::from(seconds) * SECOND);
    }

    pub(super) fn schedule_expiry(&mut self, gateway: &mut GatewayState, delay: Millis) {
        self.expires_at = gateway.clock.get_time() + delay;
        gateway.timers.schedule_item(self.expires_at, GatewayTimer::Deadline(self.id.clone()));
    }

    fn mark_expired(&mut self, gateway: &mut GatewayState) {
        self.expires_at = self.expires_at.min(gateway.clock.get_time());
        self.accept_late_slips(gateway);
        self.transition_to(gateway, Expired);
    }

    /// A deposit without legs cannot have been paid, so it becomes terminal immediately.
    pub(super) fn mark_canceled(&mut self, gateway: &mut GatewayState, reason: &'static str) {
        self.cancel_reason = Some(reason);
        self.is_terminal = self.legs.is_empty();
        if !self.is_terminal {
            self.accept_late_slips(gateway);
        }
        self.transition_to(gateway, Canceled);
    }

    fn accept_late_slips(&mut self, gateway: &mut GatewayState) {
        let deadline = gateway.clock.get_time() + DAY;
        self.late_slip_accepted_until = Some(deadline);
        gateway.timers.schedule_item(deadline, GatewayTimer::Deadline(self.id.clone()));
    }

    fn start_review(&mut self, gateway: &mut GatewayState, reason: &'static str) {
        self.review_reason = Some(reason);
        self.transition_to(gateway, UnderReview);
    }

    fn mark_settled(&mut self, gateway: &mut GatewayState, transferred: Option<i64>) {
        let percent = i64::from(self.script.transferred_percent.unwrap_or(100));
        self.transferred = transferred.unwrap_or(self.order.amount_minor * percent / 100);
        self.claim_id = (self.transferred > self.get_received_minor()).then(|| generate_id("clm"));
        self.is_terminal = true;
        let known_senders = gateway.senders.entry(self.order.end_user_ref.clone()).or_default();
        let index = known_senders.iter().position(|(_, account)| *account == self.sender);
        let index = index.unwrap_or_else(|| {
            known_senders.push((generate_id("snd"), self.sender.clone()));
            known_senders.len() - 1
        });
        self.sender_id = Some(known_senders[index].0.clone());
        gateway.balance.pending_clearing += self.get_credited_minor();
        gateway.schedule_timer(CLEARING_DELAY, GatewayTimer::ClearFunds(self.id.clone()));
        self.transition_to(gateway, Settled);
    }

    pub(super) fn transition_to(&mut self, gateway: &mut GatewayState, status: DepositStatus) {
        self.status = status;
        self.version += 1;
        let snapshot = self.to_json(gateway);
        let event_type = format!("deposit.{}", snapshot["status"].as_str().unwrap_or_default());
        gateway.emit_event(&event_type, snapshot);
    }
}
