//! Under test the log merges at 64 keys and the WAL is reused at 128 pages.

use std::collections::HashMap;
use std::sync::Arc;

use hookonce_core::rules::StateEntry;

use super::*;

fn open_backend(directory: &Path) -> Result<SqliteBackend> {
    SqliteBackend::open_backend(directory, Arc::new(|| 0))
}

fn build_key(number: u16) -> Key {
    Key::from_event("source", &number.to_string())
}

fn load_entries(store: &mut SqliteBackend, numbers: &[u16]) -> StateCache {
    let mut state_cache = StateCache::default();
    let keys = state_cache.track_keys(numbers.iter().map(|n| build_key(*n)));
    let mut on_entry = |key, entry: &[u8]| {
        state_cache.insert_loaded(key, StateEntry::from_bytes(entry).unwrap());
        Ok(())
    };
    store.load_entries(&keys, &mut on_entry).unwrap();
    state_cache
}

#[test]
fn linked_sqlite_has_no_checkpoint_race() {
    assert!(rusqlite::version_number() > 3_051_002, "{}", rusqlite::version());
}

#[test]
fn entries_stay_correct_when_merge_is_interrupted() {
    for seed in 0..10 {
        let directory = tempfile::tempdir().unwrap();
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut store = open_backend(directory.path()).unwrap();
        let mut model = HashMap::new();
        for step in 0..300 {
            store.begin_transaction().unwrap();
            let numbers: Vec<_> = (0..rng.usize(1..20)).map(|_| rng.u16(..500)).collect();
            let mut state_cache = load_entries(&mut store, &numbers);
            for number in &numbers {
                let expected = model.get(number).copied().flatten();
                assert_eq!(
                    state_cache.find_event_seq(build_key(*number)),
                    expected,
                    "seed {seed}, step {step}"
                );
            }
            let entry = (rng.u8(..4) > 0).then_some(step);
            numbers.iter().for_each(|number| match entry {
                Some(seq) => state_cache.set_entry(build_key(*number), StateEntry::Event(seq)),
                None => state_cache.remove_entry(build_key(*number)),
            });
            if rng.u8(..10) == 0 {
                // A commit that fails after the map was updated.
                store
                    .log
                    .with_log(&mut store.db, |log, db| log.append_changes(db, &state_cache))
                    .unwrap();
                store.roll_back_transaction(true);
                continue;
            }
            store.commit_transaction(&state_cache, None).unwrap();
            model.extend(numbers.iter().map(|number| (*number, entry)));
            match rng.u8(..20) {
                0 => {
                    drop(store);
                    store = open_backend(directory.path()).unwrap();
                }
                1..4 => store.merge_state_log().unwrap(),
                _ => {}
            }
        }
        let merged: Option<i64> =
            store.get_sql().query_scalar("SELECT count(*) FROM memory", &[]).unwrap();
        assert!(merged > Some(100), "seed {seed}: nothing was merged");
    }
}

#[test]
fn wal_size_stays_bounded_with_overlapping_readers() {
    let directory = tempfile::tempdir().unwrap();
    let mut store = open_backend(directory.path()).unwrap();
    let done = std::sync::atomic::AtomicBool::new(false);
    let mut largest = 0;
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                let mut reader = open_reader(directory.path()).unwrap();
                while !done.load(std::sync::atomic::Ordering::SeqCst) {
                    reader.execute_script("BEGIN; SELECT count(*) FROM bodies").unwrap();
                    std::thread::sleep(Duration::from_millis(10));
                    reader.execute_script("ROLLBACK").unwrap();
                }
            });
        }
        for seq in 0..3000_i64 {
            store.begin_transaction().unwrap();
            let insert = "INSERT INTO bodies VALUES (?1, 0, 0, '', zeroblob(20000))";
            store.get_sql().execute_statement(insert, &values![seq]).unwrap();
            store.commit_transaction(&StateCache::default(), None).unwrap();
            largest =
                largest.max(directory.path().join("hookonce.db-wal").metadata().unwrap().len());
        }
        done.store(true, std::sync::atomic::Ordering::SeqCst);
    });
    assert!(largest < 15 << 20, "60 MB went through a WAL that reached {largest} bytes");
}
