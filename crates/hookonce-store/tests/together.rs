//! Small writes that are queued at the same time share one transaction.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{join, join_all};
use hookonce_core::settings::Settings;
use hookonce_store::{CallAttemptResult, Store, StoreError};

#[tokio::test]
async fn batched_writes_share_commit_and_rejection_does_not_fail_others() {
    let directory = tempfile::tempdir().unwrap();
    let text = "[sources.line]\nprovider = 'line'\nsecret = 'a channel secret'";
    let settings = Settings::from_toml(text, &directory.path().join("hookonce.toml"), &()).unwrap();
    // Each transaction reads the clock once, and the writer can be blocked there.
    let transaction_count = Arc::new(AtomicUsize::new(0));
    let clock_mutex = Arc::new(Mutex::new(()));
    let clock_read_count = transaction_count.clone();
    let shared_mutex = clock_mutex.clone();
    let clock = move || {
        clock_read_count.fetch_add(1, SeqCst);
        shared_mutex.lock().map(|_| 0).unwrap()
    };
    let store = Store::open_store(Arc::new(settings), Arc::new(clock)).await.unwrap();
    // Returns how many transactions had begun when `submit` ran.
    let submit_while_blocked = |submit: &mut dyn FnMut()| {
        let _guard = clock_mutex.lock().unwrap();
        let previous_count = transaction_count.load(SeqCst);
        store.probe_write().now_or_never();
        while transaction_count.load(SeqCst) == previous_count {
            std::thread::yield_now();
        }
        submit();
        previous_count + 1
    };
    let put = |key| store.put_contact(key, "{}".into(), Duration::from_secs(60));

    let mut three_writes = join_all(["a", "b", "c"].map(put));
    let previous_count = submit_while_blocked(&mut || drop((&mut three_writes).now_or_never()));
    assert_eq!(three_writes.await, [Ok(()), Ok(()), Ok(())]);
    assert_eq!(transaction_count.load(SeqCst), previous_count + 1);

    let no_such_call = store.end_call(404, CallAttemptResult::Unknown, 1, String::new(), None);
    let mut two_writes = Box::pin(join(put("d"), no_such_call));
    submit_while_blocked(&mut || drop((&mut two_writes).now_or_never()));
    assert!(matches!(two_writes.await, (Ok(()), Err(StoreError::NotFound(_)))));
    assert!(store.get_contact("d").await.unwrap().is_some());
}
