use std::collections::{HashMap, HashSet, VecDeque};

use anyhow::bail;
use aws_lc_rs::digest::{SHA256, digest};
use fastrand::Rng;
use serde_json::{Value, json};

use super::PaygateOptions;
use super::api::IdempotencyRecord;
use super::auth::Nonces;
use super::clock::{DueQueue, Millis, SECOND, SandboxClock};
use super::control::{GatewayCallKind, GatewayFault};
use super::deposit::Deposit;
use super::keys::SandboxKeyRing;
use super::ledger::GatewayBalance;
use super::outbox::WebhookOutbox;
use super::request::{CreateOrderBody, GatewayBankAccount};
use super::script::{OrderScript, ScriptAction, SlipVerdict};
use super::withdrawal::Withdrawal;
use crate::mock_server::{WallClock, encode_base32};

/// The complete state of the mock gateway.
pub struct GatewayState {
    pub options: PaygateOptions,
    pub url: String,
    pub clock: SandboxClock,
    pub timers: DueQueue<GatewayTimer>,
    pub keys: SandboxKeyRing,
    pub outbox: WebhookOutbox,
    pub balance: GatewayBalance,
    pub deposits: HashMap<String, Deposit>,
    pub withdrawals: HashMap<String, Withdrawal>,
    /// Confirmed accounts and their ids, by end user.
    pub senders: HashMap<String, Vec<(String, GatewayBankAccount)>>,
    /// The fingerprints of the slips that have settled a deposit.
    pub used_slips: HashSet<String>,
    pub idempotency_records: HashMap<String, IdempotencyRecord>,
    pub nonces: Nonces,
    /// Scripts for future orders, each optionally reserved for one `merchant_reference`.
    pub scripts: VecDeque<(Option<String>, OrderScript)>,
    /// The faults to inject, each with its remaining count.
    pub faults: Vec<(GatewayCallKind, GatewayFault, u32)>,
    pub lost_response_count: u64,
    pub key_fetches: u64,
    pub order_reads: u64,
}

pub enum GatewayTimer {
    ApplyAction(String, ScriptAction),
    /// Checks whether a deposit's expiry or its late-slip deadline has passed.
    Deadline(String),
    VerifySlip {
        deposit: String,
        verdict: Option<SlipVerdict>,
        fingerprint: String,
    },
    ClearFunds(String),
    SwitchKey(usize),
}

impl GatewayState {
    pub fn new(options: PaygateOptions, wall: WallClock) -> anyhow::Result<Self> {
        let mut outbox = WebhookOutbox::new(options.retry_delays.clone());
        if let Some(url) = &options.webhook_url {
            outbox.set_url(url)?;
        }
        Ok(Self {
            options,
            url: String::new(),
            clock: SandboxClock { wall, offset: 0 },
            timers: DueQueue::new(),
            keys: SandboxKeyRing::new()?,
            outbox,
            balance: GatewayBalance::default(),
            deposits: HashMap::new(),
            withdrawals: HashMap::new(),
            senders: HashMap::new(),
            used_slips: HashSet::new(),
            idempotency_records: HashMap::new(),
            nonces: Nonces::default(),
            scripts: VecDeque::new(),
            faults: Vec::new(),
            lost_response_count: 0,
            key_fetches: 0,
            order_reads: 0,
        })
    }

    /// Advances the clock by `jump`. Each timer fires at its due time, so the timers that it schedules are
    /// also on time.
    pub fn advance_clock(&mut self, jump: Millis) {
        let final_offset = self.clock.offset + jump;
        let target_time = self.clock.get_time() + jump;
        while let Some((due, timer)) = self.timers.pop_due_item(target_time) {
            self.clock.offset += (due - self.clock.get_time()).max(0);
            self.fire_timer(timer);
        }
        self.clock.offset = final_offset;
    }

    fn fire_timer(&mut self, timer: GatewayTimer) {
        match timer {
            GatewayTimer::ApplyAction(id, action) => {
                if let Err(error) = self.apply_action(&id, action) {
                    tracing::debug!(%error, "the order has left its script");
                }
            }
            GatewayTimer::Deadline(id) => self.with_deposit(&id, Deposit::enforce_deadlines),
            GatewayTimer::VerifySlip { deposit: deposit_id, verdict, fingerprint } => {
                self.with_deposit(&deposit_id, |deposit, gateway| {
                    deposit.apply_slip_verdict(gateway, verdict, fingerprint)
                });
            }
            GatewayTimer::ClearFunds(id) => self.with_deposit(&id, Deposit::clear_funds),
            GatewayTimer::SwitchKey(key_index) => self.keys.activate_key(key_index),
        }
    }

    pub fn apply_action(&mut self, id: &str, action: ScriptAction) -> anyhow::Result<()> {
        if self.deposits.contains_key(id) {
            return self.with_deposit(id, |deposit, gateway| deposit.apply_action(gateway, action));
        }
        let Some(mut withdrawal) = self.withdrawals.remove(id) else {
            bail!("no order has the id `{id}`");
        };
        let result = withdrawal.apply_action(self, action);
        self.withdrawals.insert(id.into(), withdrawal);
        result
    }

    /// Calls `update` with deposit `id` and the rest of the state. Panics if the deposit does not exist.
    pub fn with_deposit<T>(
        &mut self,
        id: &str,
        update: impl FnOnce(&mut Deposit, &mut Self) -> T,
    ) -> T {
        let (id, mut deposit) = self.deposits.remove_entry(id).expect("deposits are never deleted");
        let result = update(&mut deposit, self);
        self.deposits.insert(id, deposit);
        result
    }

    pub fn schedule_timer(&mut self, delay: Millis, timer: GatewayTimer) {
        self.timers.schedule_item(self.clock.get_time() + delay, timer);
    }

    /// Selects the script of a new order and schedules its steps.
    pub fn begin_script(
        &mut self,
        id: &str,
        order: &CreateOrderBody,
        random: fn(&mut Rng) -> OrderScript,
        default: fn() -> OrderScript,
    ) -> OrderScript {
        let reference = &order.merchant_reference;
        let reserved_index = self
            .scripts
            .iter()
            .position(|(reserved_for, _)| reserved_for.as_ref() == Some(reference));
        let script_index = reserved_index
            .or_else(|| self.scripts.iter().position(|(reserved_for, _)| reserved_for.is_none()));
        let mut script = match script_index.and_then(|index| self.scripts.remove(index)) {
            Some((_, script)) => script,
            None if self.options.random_lifecycles => random(&mut self.derive_rng(reference)),
            None => default(),
        };
        let mut delay = 0;
        for step in std::mem::take(&mut script.steps) {
            delay += Millis::from(step.after_seconds) * SECOND;
            self.schedule_timer(delay, GatewayTimer::ApplyAction(id.into(), step.action));
        }
        script
    }

    /// Returns a generator derived only from `seed` and `subject`, so that a run does not depend on the
    /// arrival order of concurrent requests.
    pub fn derive_rng(&self, subject: &str) -> Rng {
        let hash = digest(&SHA256, subject.as_bytes());
        let subject = hash.as_ref()[..8].iter().fold(0, |sum, byte| sum << 8 | u64::from(*byte));
        Rng::with_seed(subject ^ self.options.seed.unwrap_or(0))
    }

    /// Queues a webhook of `event_type` that contains `object`.
    pub fn emit_event(&mut self, event_type: &str, object: Value) {
        let id = generate_id("evt");
        let now = self.clock.get_time();
        let fault_rng = self.options.seed.map(|_| {
            self.derive_rng(&format!("{} {}", object["merchant_reference"], object["version"]))
        });
        let mut body =
            json!({"id": id, "type": event_type, "created_at": self.clock.format_time(now)});
        body["data"]["object"] = object;
        self.outbox.enqueue_event(id, body.to_string(), now, fault_rng);
    }
}

pub fn generate_id(prefix: &str) -> String {
    format!("{prefix}_{}", encode_base32(fastrand::u128(..)))
}
