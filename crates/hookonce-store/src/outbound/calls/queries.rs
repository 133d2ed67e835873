//! Queries on the stored calls.

use hookonce_core::delivery::Seq;
use hookonce_core::key::Key;

use super::{Call, CallState, find_calls};
use crate::backend::sql::values;
use crate::{Page, Result, Store};

/// Calls have no index by order, so a lookup scans this many of the latest.
const RECENT_CALL_COUNT: usize = 100_000;

impl Store {
    /// The reference of the recent call that created `order`.
    pub async fn find_order_reference(&self, source: &str, order: &str) -> Result<Option<String>> {
        let select = "SELECT reference FROM (SELECT source, order_id, reference FROM calls
                WHERE state = 'done' ORDER BY seq DESC LIMIT ?3) AS recent
            WHERE source = ?1 AND order_id = ?2 AND reference IS NOT NULL LIMIT 1";
        let source = source.to_owned();
        let order = order.to_owned();
        self.run_read(move |sql| {
            sql.query_scalar(select, &values![&source, &order, RECENT_CALL_COUNT])
        })
        .await
    }

    /// The oldest unresolved calls. A slip or a cancellation creates no order, so it is included only if it
    /// was created after `since_ms`.
    pub async fn list_unresolved_calls(
        &self,
        since_ms: i64,
        count_max: usize,
    ) -> Result<Vec<Call>> {
        let condition = "state = 'unresolved'
            AND (created_ms > ?1 OR (path NOT LIKE '%/slip' AND path NOT LIKE '%/cancel')) ORDER BY seq LIMIT ?2";
        self.run_read(move |sql| find_calls(sql, condition, &values![since_ms, count_max])).await
    }

    pub async fn has_unresolved_call(&self, reference: Key) -> Result<bool> {
        let condition = "reference_key = ?1 AND state = 'unresolved'";
        self.run_read(move |sql| Ok(!find_calls(sql, condition, &values![&reference])?.is_empty()))
            .await
    }

    /// Whether a call under the caller's or the derived `key` has had an effect, or may have one.
    pub async fn is_call_key_in_use(&self, source: &str, key: &str) -> Result<bool> {
        let name_key = Key::from_call(source, key);
        let condition = "name_key = ?1 ORDER BY seq DESC LIMIT 1";
        let latest =
            self.run_read(move |sql| find_calls(sql, condition, &values![&name_key])).await?.pop();
        Ok(latest.is_some_and(|call| matches!(call.state, CallState::Unresolved | CallState::Done)))
    }

    /// Newest first.
    pub async fn list_calls(
        &self,
        state: CallState,
        before: Option<Seq>,
        count_max: usize,
    ) -> Result<Page<Call>> {
        let condition =
            format!("state = '{}' AND seq < ?1 ORDER BY seq DESC LIMIT ?2", state.name());
        let before = before.unwrap_or(Seq::MAX);
        let items = self
            .run_read(move |sql| find_calls(sql, &condition, &values![before, count_max]))
            .await?;
        let next = items.last().filter(|_| items.len() == count_max).map(|call| call.seq);
        Ok(Page { items, next })
    }
}
