//! Calls that change state at the payment gateway, each with an idempotency key that makes retries safe.

mod lease;
mod queries;

use bytes::Bytes;
use hookonce_core::delivery::Seq;
use hookonce_core::event::Order;
use hookonce_core::key::Key;
use hookonce_core::named_enum;
use hookonce_core::paygate::{OrderStatus, ResponseCode};
pub use lease::CALL_LEASE_DURATION;

use crate::backend::sql::{Row, Sql, Value, values};
use crate::writer::transaction::Txn;
use crate::{IngestedEvent, Result, Store, StoreError};

const COLUMNS: &str = "seq, source, key, refusals, path, content, reference, state, order_id, attempts, detail, rejection_status, rejection_code, created_ms, changed_ms, expires_ms, body";

named_enum! {
    pub enum CallState {
        /// It may or may not have had its effect.
        Unresolved = "unresolved",
        Done = "done",
        /// The gateway rejected it. The gateway may not store the rejection, so the call is not retried.
        Rejected = "refused",
        /// The gateway never processed it, so its key can be reused.
        Closed = "closed",
    }
}

#[derive(Clone, Debug)]
pub struct NewCall {
    /// The source's stored name.
    pub source: String,
    pub caller_key: Option<String>,
    pub path: String,
    /// The key that is derived from the path and the content.
    pub content_key: String,
    pub reference: Option<String>,
    /// A second order with its reference would pay out again, and the caller has not requested that.
    pub is_single_payout: bool,
    /// Absent for a slip, which is never stored.
    pub body: Option<Bytes>,
    /// How long its key may be used.
    pub ttl_ms: i64,
    /// The stored call that this request has already attempted or waited for. Such a request never
    /// starts another call, whatever state that one has reached.
    pub joined_seq: Option<Seq>,
}

#[derive(Clone, Debug)]
pub struct Call {
    pub seq: Seq,
    pub source: String,
    /// The value sent to the gateway as `Idempotency-Key`.
    pub key: String,
    /// How many earlier calls with this content were rejected.
    rejection_count: i64,
    pub path: String,
    content_key: String,
    pub reference: Option<String>,
    pub state: CallState,
    pub order: Option<String>,
    pub attempts: i64,
    /// The result of the last attempt.
    pub detail: Option<String>,
    /// The response that rejected it, if that had a code.
    pub rejection: Option<ResponseCode>,
    pub created_ms: i64,
    pub changed_ms: i64,
    expires_ms: i64,
    /// The first call's bytes.
    pub body: Option<Bytes>,
}

/// Whether a call may be attempted, or why not.
#[derive(Debug)]
pub enum BeginCallResult {
    /// Make one attempt, then pass `lease_token` to [`Store::end_call`].
    Send { call: Call, lease_token: Seq },
    /// Another attempt at this call is in flight.
    Leased(Seq),
    /// The call `joined_seq` was closed since the request's last attempt.
    Closed(Seq),
    /// The key may have expired at the gateway.
    KeyExpired(Call),
    /// The caller has been told that its key created no order, and may have released money as a result.
    Rejected(Call),
    /// The caller's key belongs to other content.
    KeyReused,
    /// This other call has the same reference, and is unresolved.
    BlockedByUnresolved(Call),
    /// This other call has the same reference, and has paid out.
    Paid(Call),
}

/// The result of the attempt that followed one [`BeginCallResult::Send`].
#[derive(Debug)]
pub enum CallAttemptResult {
    /// With the order that it created or referred to.
    Done(Option<(Order, OrderStatus)>),
    Rejected,
    /// This attempt had no effect. The call takes this state unless another attempt may have had one.
    NoEffect(CallState),
    Unknown,
}

impl Store {
    /// Stores the call's key, or finds the call that it duplicates. It precedes every attempt.
    pub async fn begin_call(&self, new_call: NewCall) -> Result<BeginCallResult> {
        self.run_batched_write(move |txn| txn.begin_call(&new_call)).await
    }

    /// Returns the call's state, and the events that had been waiting for its order.
    pub async fn end_call(
        &self,
        seq: Seq,
        attempt_result: CallAttemptResult,
        lease_token: Seq,
        detail: String,
        response_code: Option<ResponseCode>,
    ) -> Result<(CallState, Vec<IngestedEvent>)> {
        self.run_batched_write(move |txn| {
            let call = load_call(txn.get_sql(), seq)?;
            let was_exclusive = txn.release_call_lease(seq, lease_token)?;
            let update = "UPDATE calls SET attempts = attempts + 1, doubts = doubts - ?3,
                detail = CASE WHEN state = 'refused' THEN detail ELSE ?2 END WHERE seq = ?1 RETURNING doubts";
            let had_no_effect = matches!(attempt_result, CallAttemptResult::NoEffect(_));
            let unknown_outcome_count = txn.get_sql().query_scalar(update, &values![seq, &detail, had_no_effect])?;
            let (state, order) = match &attempt_result {
                CallAttemptResult::Done(order) => (CallState::Done, order.as_ref()),
                _ if call.state != CallState::Unresolved => (call.state, None),
                CallAttemptResult::Rejected if was_exclusive => (CallState::Rejected, None),
                CallAttemptResult::NoEffect(state) if unknown_outcome_count == Some(0i64) => (*state, None),
                _ => (call.state, None),
            };
            if let Some(ResponseCode { status, code }) = &response_code
                && (call.state, state) == (CallState::Unresolved, CallState::Rejected)
            {
                let update = "UPDATE calls SET rejection_status = ?2, rejection_code = ?3 WHERE seq = ?1";
                txn.get_sql().execute_statement(update, &values![seq, i64::from(*status), code])?;
            }
            txn.set_call_state(seq, state, order.map(|(order, _)| &*order.id))?;
            let Some((order, order_status)) = order else { return Ok((state, Vec::new())) };
            // Routes have not seen this response, so the order is polled once if money has already moved.
            let has_moved_money = order_status.is_terminal || order.kind == "withdrawal";
            let seen_version = if has_moved_money { 0 } else { order_status.version };
            txn.watch_order(&call.source, order, &order_status.status, seen_version)?;
            Ok((state, txn.confirm_order(&call.source, order)?))
        })
        .await
    }

    /// Records an operator's assertion that an unresolved call created no order.
    pub async fn close_call(&self, seq: Seq) -> Result<()> {
        let actor = self.1;
        self.run_write(move |txn| match load_call(txn.get_sql(), seq)?.state {
            CallState::Unresolved if txn.is_call_leased(seq)? => Err(StoreError::Rejected(format!(
                "call {seq} has an attempt in flight that may create the order; stop repeating the call, then close it"
            ))),
            CallState::Unresolved => {
                txn.audit_bulk_action(actor, "close", "call", &[seq])?;
                txn.set_call_state(seq, CallState::Closed, None)
            }
            state => Err(StoreError::Rejected(format!("call {seq} is already {}", state.name()))),
        })
        .await
    }
}

impl Txn<'_> {
    fn begin_call(&mut self, new_call: &NewCall) -> Result<BeginCallResult> {
        let name = new_call.caller_key.as_ref().unwrap_or(&new_call.content_key);
        let name_key = Key::from_call(&new_call.source, name);
        let now_ms = self.now_ms();
        let latest = "name_key = ?1 ORDER BY seq DESC LIMIT 1";
        // Force a durable write, or a crash could lose a key that has been sent.
        let seq = self.context.allocate_seq();
        if let Some(joined_seq) = new_call.joined_seq {
            let call = load_call(self.get_sql(), joined_seq)?;
            return self.begin_attempt(call, new_call, seq);
        }
        let rejection_count = match find_calls(self.get_sql(), latest, &values![&name_key])?.pop() {
            None => 0,
            Some(call) if call.state == CallState::Closed => call.rejection_count,
            Some(call) if call.content_key != new_call.content_key => {
                return Ok(BeginCallResult::KeyReused);
            }
            Some(call) if call.state == CallState::Rejected && new_call.caller_key.is_none() => {
                call.rejection_count + 1
            }
            Some(call) => return self.begin_attempt(call, new_call, seq),
        };
        let reference_key = new_call
            .reference
            .as_ref()
            .map(|it| Key::from_reference(&new_call.source, &new_call.path, it));
        if let Some(other) = self.find_call_by_reference(reference_key, CallState::Unresolved)? {
            return Ok(BeginCallResult::BlockedByUnresolved(other));
        }
        if new_call.is_single_payout
            && let Some(other) = self.find_call_by_reference(reference_key, CallState::Done)?
        {
            return Ok(BeginCallResult::Paid(other));
        }
        let key =
            if rejection_count == 0 { name.clone() } else { format!("{name}_{rejection_count}") };
        let columns = "seq, source, key, refusals, path, content, reference, state, attempts, created_ms, changed_ms, expires_ms, body, name_key, reference_key, doubts";
        let row = values![
            seq,
            &new_call.source,
            &key,
            rejection_count,
            &new_call.path,
            &new_call.content_key,
            &new_call.reference,
            CallState::Unresolved.name(),
            0i64,
            now_ms,
            now_ms,
            now_ms + new_call.ttl_ms,
            &new_call.body,
            &name_key,
            &reference_key,
            1i64,
        ];
        self.get_sql().insert_rows("calls", columns, &row)?;
        self.acquire_call_lease(seq, seq)?;
        Ok(BeginCallResult::Send { call: load_call(self.get_sql(), seq)?, lease_token: seq })
    }

    /// Decides whether the stored `call` may have another attempt now.
    fn begin_attempt(
        &mut self,
        call: Call,
        new_call: &NewCall,
        lease_token: Seq,
    ) -> Result<BeginCallResult> {
        let is_expired =
            self.now_ms() >= call.expires_ms || call.body.is_some() != new_call.body.is_some();
        match call.state {
            CallState::Rejected => return Ok(BeginCallResult::Rejected(call)),
            CallState::Closed => return Ok(BeginCallResult::Closed(call.seq)),
            _ if is_expired => return Ok(BeginCallResult::KeyExpired(call)),
            // The gateway only replays its response, so these attempts may overlap.
            CallState::Done => {}
            CallState::Unresolved if self.is_call_leased(call.seq)? => {
                return Ok(BeginCallResult::Leased(call.seq));
            }
            CallState::Unresolved => self.acquire_call_lease(call.seq, lease_token)?,
        }
        let update = "UPDATE calls SET doubts = doubts + 1 WHERE seq = ?1";
        self.get_sql().execute_statement(update, &values![call.seq])?;
        Ok(BeginCallResult::Send { call, lease_token })
    }

    /// Resolves the call whose response was lost, now that its order is known. This overrides an operator's
    /// assertion that there was no order.
    pub fn resolve_call(&mut self, reference: Option<Key>, order: &Order) -> Result<()> {
        let unresolved = self.find_call_by_reference(reference, CallState::Unresolved)?;
        let Some(call) = unresolved.or(self.find_call_by_reference(reference, CallState::Closed)?)
        else {
            return Ok(());
        };
        self.set_call_state(call.seq, CallState::Done, Some(&order.id))
    }

    fn find_call_by_reference(
        &mut self,
        reference: Option<Key>,
        state: CallState,
    ) -> Result<Option<Call>> {
        let condition = "reference_key = ?1 AND state = ?2";
        Ok(find_calls(self.get_sql(), condition, &values![&reference, state.name()])?.pop())
    }

    fn set_call_state(&mut self, seq: Seq, state: CallState, order: Option<&str>) -> Result<()> {
        if state != CallState::Unresolved {
            self.delete_call_lease(seq)?;
        }
        let update = "UPDATE calls SET state = ?2, order_id = coalesce(?3, order_id), changed_ms = ?4 WHERE seq = ?1";
        let now_ms = self.now_ms();
        self.get_sql()
            .execute_statement(update, &values![seq, state.name(), order, now_ms])
            .map(drop)
    }
}

fn load_call(sql: &mut dyn Sql, seq: Seq) -> Result<Call> {
    let call = find_calls(sql, "seq = ?1", &values![seq])?.pop();
    call.ok_or_else(|| StoreError::NotFound(format!("there is no call {seq}")))
}

pub fn find_calls(sql: &mut dyn Sql, condition: &str, values: &[Value]) -> Result<Vec<Call>> {
    sql.collect_rows(&format!("SELECT {COLUMNS} FROM calls WHERE {condition}"), values, read_call)
}

fn read_call(row: &mut Row) -> Result<Call> {
    Ok(Call {
        seq: row.take_value()?,
        source: row.take_value()?,
        key: row.take_value()?,
        rejection_count: row.take_value()?,
        path: row.take_value()?,
        content_key: row.take_value()?,
        reference: row.take_value()?,
        state: row.take_named()?,
        order: row.take_value()?,
        attempts: row.take_value()?,
        detail: row.take_value()?,
        rejection: (row.take_value::<Option<usize>>()?.zip(row.take_value()?))
            .map(|(status, code)| ResponseCode { status: status as u16, code }),
        created_ms: row.take_value()?,
        changed_ms: row.take_value()?,
        expires_ms: row.take_value()?,
        body: row.take_value()?,
    })
}
