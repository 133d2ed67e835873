//! The public keys that a sender publishes, fetched when needed and kept for a day.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use hookonce_core::source::{KeyList, SigningKeys};
use jiff::Timestamp;
use parking_lot::Mutex;

use crate::Engine;
use crate::destinations::http::read_body_prefix;

const KEYS_TTL_MS: i64 = 24 * 3_600_000;
const FETCH_TIMEOUT: Duration = Duration::from_secs(5);

/// By URL, so that sources of one gateway share their keys.
#[derive(Default)]
pub struct SigningKeyCaches(Mutex<HashMap<String, Arc<SigningKeyCache>>>);

#[derive(Default)]
struct SigningKeyCache {
    /// With the time when they were fetched.
    keys: Mutex<(Arc<SigningKeys>, i64)>,
    /// Held during a fetch. It has the time of the last one that an unknown key caused.
    fetch_lock: tokio::sync::Mutex<Option<Instant>>,
}

impl SigningKeyCaches {
    fn get_or_create(&self, url: &str) -> Arc<SigningKeyCache> {
        let mut caches = self.0.lock();
        caches.get(url).cloned().unwrap_or_else(|| caches.entry(url.into()).or_default().clone())
    }
}

impl Engine {
    /// Returns an empty set once the keys have expired, so that the next request fetches them.
    pub(crate) fn get_cached_signing_keys(&self, url: &str) -> Arc<SigningKeys> {
        let cache = self.signing_keys.get_or_create(url);
        let mut keys = cache.keys.lock();
        if keys.1 != 0 && !is_fresh(keys.1) {
            *keys = Default::default();
        }
        keys.0.clone()
    }

    /// Keys newer than `known`, which lacked the one that a request named.
    pub(crate) async fn fetch_newer_signing_keys(
        &self,
        list: &KeyList,
        known: &Arc<SigningKeys>,
    ) -> Result<Arc<SigningKeys>, String> {
        let url = &list.url;
        let cache = self.signing_keys.get_or_create(&list.url);
        let mut last_fetch = cache.fetch_lock.lock().await;
        if Arc::ptr_eq(known, &self.get_cached_signing_keys(url)) {
            if last_fetch.is_some_and(|fetched_at| fetched_at.elapsed() < list.fetch_interval_min) {
                return Err(
                    "it names an unknown key, and the list has only just been asked for".into()
                );
            }
            *last_fetch = Some(Instant::now());
            // Measure the pause from the end of a failed fetch, or each waiting request would fetch in
            // turn.
            self.fetch_signing_keys(list, &cache)
                .await
                .inspect_err(|_| *last_fetch = Some(Instant::now()))?;
        }
        Ok(self.get_cached_signing_keys(url))
    }

    pub(crate) async fn refresh_signing_keys(self: Arc<Self>, list: KeyList) {
        let cache = self.signing_keys.get_or_create(&list.url);
        let _fetching = cache.fetch_lock.lock().await;
        let _ = self.fetch_signing_keys(&list, &cache).await;
    }

    /// Loads the stored keys, and fetches new ones well before they expire, so that no webhook has
    /// to wait for them.
    pub(crate) async fn run_key_prefetch_loop(self: Arc<Self>, list: KeyList) {
        let cache = self.signing_keys.get_or_create(&list.url);
        loop {
            let fetching = cache.fetch_lock.lock().await;
            if let Ok(Some(stored)) = self.store.get_signing_keys(&list.url).await
                && let Ok(keys) = list.parse_response(stored.value.as_bytes())
                && is_fresh(stored.updated_ms)
                && stored.updated_ms > cache.keys.lock().1
            {
                *cache.keys.lock() = (Arc::new(keys), stored.updated_ms);
            }
            let age_ms = Timestamp::now().as_millisecond() - cache.keys.lock().1;
            if age_ms > KEYS_TTL_MS / 2 {
                let _ = self.fetch_signing_keys(&list, &cache).await;
            }
            drop(fetching);
            tokio::time::sleep(Duration::from_secs(3600)).await;
        }
    }

    async fn fetch_signing_keys(
        &self,
        list: &KeyList,
        cache: &SigningKeyCache,
    ) -> Result<(), String> {
        let url = &list.url;
        let fetch = async {
            let response = self
                .client
                .get(url)
                .timeout(FETCH_TIMEOUT)
                .send()
                .await
                .map_err(reqwest::Error::without_url)?;
            ensure!(response.status().is_success(), "the answer was HTTP {}", response.status());
            let body = String::from_utf8(read_body_prefix(response, KeyList::BYTES_MAX).await)?;
            let keys = list.parse_response(body.as_bytes()).map_err(anyhow::Error::msg)?;
            *cache.keys.lock() = (Arc::new(keys), Timestamp::now().as_millisecond());
            // The keys work without the store, which reports its own failure.
            let _ =
                tokio::time::timeout(FETCH_TIMEOUT, self.store.save_signing_keys(url, body)).await;
            Ok(())
        };
        let result = fetch
            .await
            .context("fetching them failed; check `api_url`")
            .map_err(|error| format!("{error:#}"));
        result.inspect_err(|error| tracing::warn!(error, "the signing keys could not be fetched"))
    }
}

fn is_fresh(fetched_ms: i64) -> bool {
    (Timestamp::now().as_millisecond() - fetched_ms).abs() < KEYS_TTL_MS
}
