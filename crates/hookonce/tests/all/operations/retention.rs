//! Pruning. Tests that need to advance the clock by days call the store directly.

use std::sync::atomic::AtomicI64;

use hookonce_core::event::Payload;
use hookonce_core::rules::{EventOutcome, PreparedEvent};
use hookonce_core::settings::Settings;
use hookonce_store::{CallState, NewCall, PruneStep, RetentionClock, Store};
use jiff::Timestamp;

use super::*;

on_both_stores!(
    pruning_removes_bodies_then_keys_but_keeps_outstanding_events,
    duplicate_is_detected_while_its_key_is_retained,
);

const DAY_MS: i64 = 86_400_000;

async fn pruning_removes_bodies_then_keys_but_keeps_outstanding_events(backend: StoreBackend) {
    let app = MockReceiver::start_server().await;
    let store = backend.create_store_setting();
    let once = build_route("paid", "shop", "app") + "once = 'hook.object'\n";
    let queue = "[destinations.queue]\ntype = 'pull'\n".to_owned()
        + &build_route("chat", "line", "queue")
        + "when = 'hook.id == \"e0\"'";
    let settings = |keep| {
        format!(
            "{store}keep = {{ {keep} }}\n{}{}{once}{queue}",
            build_source_settings(),
            build_http_destination("app", &app.url)
        )
    };
    let mut gateway = Gateway::start(&settings("bodies = '500ms'")).await;
    send_texts(&gateway, 0..1200).await;
    gateway.create_sender("shop").send_expecting_ack(build_order_event("o1", 2, 5)).await;
    let id = app.wait_for_requests(1).await[0].get_header("webhook-id").to_owned();
    wait_until("the body is pruned", async || {
        run_json_command(&gateway, "events o1-v2").await["body"].is_null()
    })
    .await;
    assert!(
        run_command_line(&gateway, &format!("replay {id}"))
            .await
            .expect_failure()
            .contains("pruned")
    );
    gateway.create_sender("shop").send_expecting_ack(build_order_event("o1", 2, 5)).await;
    assert_eq!(gateway.get_metric("events_total", "duplicate").await, 1);

    gateway.write_settings(&settings("bodies = '500ms', keys = '1s'"));
    gateway.restart().await;
    wait_until("only what is owed is left", async || {
        collect_field(&gateway.list_items("/api/events").await, "id") == ["e0"]
    })
    .await;
    assert!(run_json_command(&gateway, "events e0").await["body"].is_string());
    assert_eq!(run_json_command(&gateway, "objects o1").await["remembered_in"][0], "paid");
    // The version and the `once` key are kept permanently.
    for version in [1, 3] {
        gateway.create_sender("shop").send_expecting_ack(build_order_event("o1", version, 5)).await;
    }
    let withheld = gateway.get_metric("effects_withheld_total", "shop").await;
    assert_eq!(
        (gateway.get_metric("events_total", "stale").await, withheld, app.get_request_count()),
        (1, 1, 1)
    );
}

/// A store with a mock clock. PostgreSQL's clock is not mocked, so there only pruning uses the advanced
/// time.
struct RetentionFixture {
    store: Store,
    now_ms: Arc<AtomicI64>,
    directory: tempfile::TempDir,
}

impl RetentionFixture {
    async fn open_store(backend: StoreBackend) -> RetentionFixture {
        let directory = tempfile::tempdir().unwrap();
        let text = backend.create_store_setting() + &build_source_settings();
        let settings =
            Arc::new(Settings::from_toml(&text, &directory.path().join("x.toml"), &()).unwrap());
        let now_ms = Arc::new(AtomicI64::new(Timestamp::now().as_millisecond()));
        let clock = now_ms.clone();
        let store = Store::open_store(settings.clone(), Arc::new(move || clock.load(SeqCst)))
            .await
            .unwrap();
        store.apply_settings(settings).await.unwrap();
        RetentionFixture { store, now_ms, directory }
    }

    async fn ingest_events(&self, numbers: Range<usize>) -> EventOutcome {
        let source_with_routes = self.store.get_settings().sources["line"].clone();
        let prepare_event = |number| {
            let body =
                build_line_batch(&[build_line_text_event(&format!("e{number}"), &"ก".repeat(200))])
                    .into();
            let event =
                source_with_routes.source.identify_event(Payload { body, ..Payload::default() });
            PreparedEvent::new(source_with_routes.clone(), event, self.now_ms.load(SeqCst), None)
        };
        self.store.ingest_events(numbers.map(prepare_event).collect(), Box::new(())).await.unwrap()
            [0]
        .outcome
    }

    async fn advance_and_prune(&self, days: i64) {
        let now_ms = self.now_ms.fetch_add(days * DAY_MS, SeqCst) + days * DAY_MS;
        let mut step = Some(PruneStep::default());
        while let Some(next) = step {
            step = self.store.run_prune_step(next, now_ms).await.unwrap();
        }
    }
}

async fn duplicate_is_detected_while_its_key_is_retained(backend: StoreBackend) {
    let fixture = RetentionFixture::open_store(backend).await;
    assert_eq!(fixture.ingest_events(0..3).await, EventOutcome::Accepted);
    for (days, has_body) in [(29, true), (3, false), (57, false)] {
        fixture.advance_and_prune(days).await;
        let seq = fixture.store.search_by_id("e0").await.unwrap().events[0].seq;
        assert_eq!(fixture.store.get_event(seq).await.unwrap().payload.is_some(), has_body);
        assert_eq!(fixture.ingest_events(0..3).await, EventOutcome::Duplicate);
    }
    fixture.advance_and_prune(2).await;
    assert_eq!(fixture.ingest_events(0..3).await, EventOutcome::Accepted);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn postgres_row_count_stays_bounded() {
    let fixture = RetentionFixture::open_store(StoreBackend::Postgres).await;
    let mut row_counts = Vec::new();
    for round in 0..3 {
        fixture.ingest_events(round * 600..(round + 1) * 600).await;
        // The second pass is late enough to delete the keys that no event row references.
        fixture.advance_and_prune(100).await;
        fixture.advance_and_prune(20).await;
        let location = fixture.store.get_settings().store.clone();
        let file = fixture.directory.path().join(format!("{round}.db"));
        let count = move || {
            hookonce_store::create_backup(&location, &file, &|_, _| ()).unwrap();
            let count_rows_sql = "SELECT (SELECT count(*) FROM memory) + (SELECT count(*) FROM events) + (SELECT count(*) FROM bodies)";
            rusqlite::Connection::open(file)
                .unwrap()
                .query_row(count_rows_sql, [], |row| row.get::<_, i64>(0))
                .unwrap()
        };
        row_counts.push(tokio::task::spawn_blocking(count).await.unwrap());
    }
    assert_eq!(row_counts, [0, 0, 0]);
}

#[tokio::test]
async fn embedded_file_size_stays_bounded() {
    let fixture = RetentionFixture::open_store(StoreBackend::Embedded).await;
    let mut used_bytes = Vec::new();
    for round in 0..18 {
        fixture.ingest_events(round * 300..(round + 1) * 300).await;
        fixture.advance_and_prune(20).await;
        let file =
            rusqlite::Connection::open(fixture.directory.path().join("hookonce-data/hookonce.db"));
        // The state log is merged at a size threshold that this test does not reach.
        let used_bytes_sql =
            "SELECT page_count * page_size - (SELECT sum(length(changes)) FROM memory_log)
            FROM pragma_page_count, pragma_page_size";
        used_bytes
            .push(file.unwrap().query_row(used_bytes_sql, [], |row| row.get::<_, i64>(0)).unwrap());
    }
    assert!(used_bytes[17] < used_bytes[6] * 5 / 4, "{used_bytes:?}");
}

#[tokio::test]
async fn embedded_store_is_ignored_by_git() {
    let gateway = Gateway::start(&build_source_settings()).await;
    assert_eq!(std::fs::read(gateway.resolve_path("hookonce-data/.gitignore")).unwrap(), b"*\n");
}

fn build_call(key: &str, life_ms: i64) -> NewCall {
    NewCall {
        joined_seq: None,
        source: "shop".into(),
        caller_key: Some(key.into()),
        path: "/v1/pay/deposits".into(),
        content_key: key.into(),
        reference: None,
        is_single_payout: false,
        body: Some(r#"{"end_user_ref":"u1"}"#.into()),
        ttl_ms: life_ms,
    }
}

impl RetentionFixture {
    async fn run_pruning_pass(&self, clock: &RetentionClock) {
        let time = clock.record_elapsed_time().await.unwrap();
        let mut step = Some(PruneStep::default());
        while let Some(next) = step {
            step = self.store.run_prune_step(next, time.clone()).await.unwrap();
        }
    }

    /// Newest first.
    async fn list_call_body_presence(&self, state: CallState) -> Vec<bool> {
        let calls = self.store.list_calls(state, None, 10).await.unwrap().items;
        calls.iter().map(|call| call.body.is_some()).collect()
    }
}

#[tokio::test]
async fn events_contacts_and_calls_stored_under_a_slow_clock_survive_its_correction() {
    let fixture = RetentionFixture::open_store(StoreBackend::Embedded).await;
    let clock = RetentionClock::new(&fixture.store).await;
    fixture.now_ms.fetch_sub(400 * DAY_MS, SeqCst);
    fixture.ingest_events(0..3).await;
    let day = std::time::Duration::from_secs(86_400);
    fixture.store.put_contact("u1", r#"{"phone":"1"}"#.into(), day).await.unwrap();
    fixture.store.begin_call(build_call("long", 7 * DAY_MS)).await.unwrap();
    fixture.store.begin_call(build_call("short", 1)).await.unwrap();
    fixture.now_ms.fetch_add(400 * DAY_MS, SeqCst);

    wait_until("the body of the short-lived call is pruned", async || {
        fixture.run_pruning_pass(&clock).await;
        !fixture.list_call_body_presence(CallState::Unresolved).await[0]
    })
    .await;
    assert_eq!(fixture.list_call_body_presence(CallState::Unresolved).await, [false, true]);
    assert!(fixture.store.get_contact("u1").await.unwrap().is_some());
    assert_eq!(fixture.ingest_events(0..3).await, EventOutcome::Duplicate);
}

#[tokio::test]
async fn store_without_a_retention_clock_keeps_the_ages_of_its_events() {
    let fixture = RetentionFixture::open_store(StoreBackend::Embedded).await;
    fixture.ingest_events(0..1).await;
    fixture.store.begin_call(build_call("old", 7 * DAY_MS)).await.unwrap();
    fixture.now_ms.fetch_add(100 * DAY_MS, SeqCst);
    fixture.ingest_events(1..2).await;
    fixture.store.begin_call(build_call("new", 7 * DAY_MS)).await.unwrap();
    fixture.now_ms.fetch_add(400 * DAY_MS, SeqCst);

    fixture.run_pruning_pass(&RetentionClock::new(&fixture.store).await).await;
    assert_eq!(fixture.list_call_body_presence(CallState::Unresolved).await, [true, false]);
    assert_eq!(
        [fixture.ingest_events(0..1).await, fixture.ingest_events(1..2).await],
        [EventOutcome::Accepted, EventOutcome::Duplicate]
    );
}

on_both_stores!(erased_unresolved_call_loses_its_body_once_it_is_resolved);

async fn erased_unresolved_call_loses_its_body_once_it_is_resolved(backend: StoreBackend) {
    let fixture = RetentionFixture::open_store(backend).await;
    let begun = fixture.store.begin_call(build_call("k1", 7 * DAY_MS)).await.unwrap();
    let hookonce_store::BeginCallResult::Send { call, lease_token } = begun else {
        panic!("{begun:?}")
    };
    let outcome = hookonce_store::CallAttemptResult::Unknown;
    fixture.store.end_call(call.seq, outcome, lease_token, String::new(), None).await.unwrap();
    let erased = fixture.store.erase_calls_of_contact("u1").await.unwrap();
    assert_eq!((erased.erased_count, erased.unresolved.len()), (0, 1));
    fixture.advance_and_prune(0).await;
    assert_eq!(fixture.list_call_body_presence(CallState::Unresolved).await, [true]);
    fixture.store.close_call(erased.unresolved[0]).await.unwrap();
    fixture.advance_and_prune(0).await;
    assert_eq!(fixture.list_call_body_presence(CallState::Closed).await, [false]);
}
