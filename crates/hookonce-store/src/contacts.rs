//! The contacts that the application has stored.

use std::time::Duration;

use bytes::Bytes;
use hookonce_core::key::Key;
use hookonce_expr::json::Json;

use crate::backend::sql::values;
use crate::maintenance::retention_clock::TRUSTED_MS_SQL;
use crate::writer::transaction::Txn;
use crate::{Result, Store, StoreError, build_corruption_error};

impl Store {
    /// `data` must be a JSON object. Deliveries that wait for this contact become due immediately.
    pub async fn put_contact(&self, key: &str, data: Bytes, ttl: Duration) -> Result<()> {
        let key = Key::from_contact(key);
        Json::from_bytes(&data)
            .map_err(|error| StoreError::Rejected(format!("the contact is unreadable: {error}")))?;
        self.run_batched_write(move |txn| {
            let now_ms = txn.now_ms();
            // If the wall clock is behind, the contact would otherwise expire when the clock is corrected.
            let trusted_ms = txn.get_sql().query_scalar::<i64>(&format!("SELECT {TRUSTED_MS_SQL}"), &[])?;
            let expires_ms = now_ms.max(trusted_ms.unwrap_or(0)).saturating_add(ttl.as_millis() as i64);
            let upsert = "INSERT INTO contacts VALUES (?1, ?2, ?3) ON CONFLICT (key) DO UPDATE SET expires_ms = ?2, data = ?3";
            txn.get_sql().execute_statement(upsert, &values![&key, expires_ms, &data])?;
            let update = "UPDATE owed SET due_ms = ?2, changed_ms = ?2 WHERE awaits = ?1 RETURNING destination";
            for destination in txn.get_sql().query_column::<String>(update, &values![&key, now_ms])? {
                txn.notify_destination(&destination);
            }
            Ok(())
        })
        .await
    }

    /// Returns an unexpired contact and its expiry time.
    pub async fn get_contact(&self, key: &str) -> Result<Option<(Bytes, i64)>> {
        let key = Key::from_contact(key);
        self.run_batched_write(move |txn| txn.load_contact(key)).await
    }

    /// Returns whether the contact existed.
    pub async fn delete_contact(&self, key: &str) -> Result<bool> {
        let key = Key::from_contact(key);
        self.run_write(move |txn| {
            let row_count = txn
                .get_sql()
                .execute_statement("DELETE FROM contacts WHERE key = ?1", &values![&key])?;
            if row_count > 0 {
                txn.backend.request_purge();
            }
            Ok(row_count > 0)
        })
        .await
    }
}

impl Txn<'_> {
    pub fn load_contacts(&mut self, keys: impl IntoIterator<Item = Key>) -> Result<()> {
        for key in keys {
            if !self.state_cache.contacts.found.contains_key(&key)
                && let Some((data, _)) = self.load_contact(key)?
            {
                self.state_cache.contacts.found.insert(
                    key,
                    Json::from_bytes(&data).map_err(|_| build_corruption_error("a contact"))?,
                );
            }
        }
        Ok(())
    }

    fn load_contact(&mut self, key: Key) -> Result<Option<(Bytes, i64)>> {
        let select = format!(
            "SELECT data, expires_ms FROM contacts WHERE key = ?1 AND expires_ms > ?2 AND expires_ms > {TRUSTED_MS_SQL}"
        );
        let now_ms = self.now_ms();
        Ok(self
            .get_sql()
            .collect_rows(&select, &values![&key, now_ms], |row| {
                Ok((row.take_value()?, row.take_value()?))
            })?
            .pop())
    }
}
