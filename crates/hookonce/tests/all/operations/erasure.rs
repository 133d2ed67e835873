//! What is left of an erased event, in the API and in the files of a running gateway.

use serde_json::json;

use super::*;

on_both_stores!(
    erased_text_remains_only_in_listed_deliveries_until_they_complete,
    unsend_removes_the_text_from_attempts_and_files,
    erase_removes_the_text_from_the_events_reason_and_notes,
);

const TEXT: &str = "my-card-is-4242";

/// A receiver that echoes `TEXT` if a request contains it, with a status that the test can change.
async fn start_echo_receiver(status: u16) -> (MockReceiver, Arc<AtomicU16>) {
    let status = Arc::new(AtomicU16::new(status));
    let shared = status.clone();
    let receiver = MockReceiver::with_handler(move |request, _| {
        let quote = if request.parse_json().to_string().contains(TEXT) { TEXT } else { "" };
        std::future::ready((StatusCode::from_u16(shared.load(SeqCst)).unwrap(), quote))
    });
    (receiver.await, status)
}

fn build_order(object: &str, text: &str) -> String {
    json!({"id": object, "data": {"id": object, "version": 1, "text": text}}).to_string()
}

/// Every event or delivery of `list`, in detail.
async fn get_details(gateway: &Gateway, list: &str) -> Vec<Value> {
    let mut details = Vec::new();
    for item in gateway.list_items(list).await {
        details.push(gateway.get_json(&format!("{list}/{}", item["seq"])).await);
    }
    details
}

async fn assert_text_is_gone(gateway: &Gateway) {
    for list in ["/api/events", "/api/deliveries"] {
        let details = json!(get_details(gateway, list).await).to_string();
        assert!(!details.contains(TEXT), "{details}");
    }
    assert!(!gateway.has_text_on_disk(TEXT));
}

async fn wait_for_count(gateway: &Gateway, state: &str, count: i64) {
    wait_until(state, async || get_delivery_count(gateway, state).await == count).await;
}

async fn erased_text_remains_only_in_listed_deliveries_until_they_complete(backend: StoreBackend) {
    let (app, status) = start_echo_receiver(500).await;
    let routes = build_http_destination("app2", &app.url)
        + "retry = []\n"
        + &build_route("second", "shop", "app2")
        + "body = 'event.data'\n";
    let gateway =
        backend.start_gateway(&(build_forwarding_settings(&app.url, "retry = []") + &routes)).await;
    gateway.create_sender("shop").send_expecting_ack(build_order("o1", TEXT)).await;
    wait_for_count(&gateway, "dead", 2).await;
    let before = get_details(&gateway, "/api/deliveries").await;
    assert!(before[0]["reason"].as_str().unwrap().contains(TEXT));
    let seqs = collect_field(&before, "seq");

    for flag in ["--preview", "--yes"] {
        let output =
            run_command_line(&gateway, &format!("erase --object o1 {flag}")).await.expect_success();
        assert!(
            seqs.iter().all(|seq| output.contains(&format!("Delivery {seq} to app"))),
            "{output}"
        );
    }
    for (old, new) in before.iter().zip(get_details(&gateway, "/api/deliveries").await) {
        assert!(!format!("{}{}", new["reason"], new["history"]).contains(TEXT), "{new}");
        assert!(new["reason"].as_str().unwrap().contains("sends it on a retry"));
        assert_eq!(new["history"][0]["status"], 500);
        let mut expected = old["history"][0].clone();
        expected["detail"] = new["history"][0]["detail"].clone();
        assert!(
            expected
                .as_object()
                .unwrap()
                .iter()
                .all(|(name, value)| new["history"][0][name] == *value)
        );
    }

    for seq in &seqs {
        run_command_line(&gateway, &format!("retry {seq}")).await.expect_success();
    }
    app.wait_for_requests(4).await;
    wait_for_count(&gateway, "dead", 2).await;
    run_command_line(&gateway, &format!("discard {}", seqs[0])).await.expect_success();
    status.store(200, SeqCst);
    run_command_line(&gateway, &format!("retry {}", seqs[1])).await.expect_success();
    wait_for_count(&gateway, "delivered", 1).await;
    assert_eq!(app.list_requests()[4].parse_json()["text"], TEXT);
    // The commit is visible to readers just before the purge that follows it.
    wait_until("the files are purged", async || !gateway.has_text_on_disk(TEXT)).await;
    assert_text_is_gone(&gateway).await;
}

async fn unsend_removes_the_text_from_attempts_and_files(backend: StoreBackend) {
    let (app, _status) = start_echo_receiver(500).await;
    let gateway = backend.start_gateway(&build_forwarding_settings(&app.url, "retry = []")).await;
    let line = gateway.create_sender("line");
    line.send_expecting_ack(build_line_batch(&[
        build_line_text_event("1", TEXT),
        build_line_text_event("2", "this stays"),
    ]))
    .await;
    wait_for_count(&gateway, "dead", 2).await;
    let seq = &collect_field(&gateway.list_items("/api/deliveries").await, "seq")[0];
    run_command_line(&gateway, &format!("discard {seq}")).await.expect_success();
    assert_eq!(gateway.has_text_on_disk(TEXT), backend == StoreBackend::Embedded);

    let unsend = json!({"type": "unsend", "webhookEventId": "u1", "unsend": {"messageId": "m1"}});
    line.send_expecting_ack(build_line_batch(&[unsend.to_string()])).await;
    assert!(!gateway.has_text_on_disk(TEXT));
    assert_text_is_gone(&gateway).await;
    assert!(json!(get_details(&gateway, "/api/events").await).to_string().contains("this stays"));
}

async fn erase_removes_the_text_from_the_events_reason_and_notes(backend: StoreBackend) {
    let routes = build_pull_settings("queue", "shop") + "once = 'event.data.text'\n";
    let gateway = backend.start_gateway(&(build_source_settings() + &routes)).await;
    let shop = gateway.create_sender("shop");
    shop.send_expecting_ack(
        json!({"id": "odd", "data": {"id": "o3", "version": TEXT}}).to_string(),
    )
    .await;
    for object in ["o1", "o2"] {
        shop.send_expecting_ack(build_order(object, "a-once-key")).await;
    }
    let event = &get_details(&gateway, "/api/events").await[2];
    assert!(event["notes"].to_string().contains("a-once-key"), "{event}");
    for object in ["o2", "o3"] {
        run_command_line(&gateway, &format!("erase --object {object} --yes"))
            .await
            .expect_success();
    }
    assert_text_is_gone(&gateway).await;
    assert!(!get_details(&gateway, "/api/events").await[2].to_string().contains("a-once-key"));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn erase_reports_a_reader_that_blocks_the_purge_and_purges_later() {
    let gateway = Gateway::start(&build_source_settings()).await;
    gateway.create_sender("shop").send_expecting_ack(build_order("o1", TEXT)).await;
    let reader = gateway.open_database();
    reader.execute_batch("BEGIN").unwrap();
    assert_eq!(reader.query_row("SELECT count(*) FROM bodies", [], |row| row.get(0)), Ok(1));
    assert!(
        run_command_line(&gateway, "erase --object o1 --yes")
            .await
            .expect_success()
            .contains("files still hold")
    );
    drop(reader);
    // The readiness probe commits, and a commit retries the purge.
    wait_until("the files are purged", async || {
        gateway.is_ready().await && !gateway.has_text_on_disk(TEXT)
    })
    .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn no_page_keeps_erased_text_after_rows_have_moved() {
    let app = MockReceiver::start_server().await;
    let routes = build_route("second", "line", "app") + "body = 'event.message'\n";
    let gateway = Gateway::start(&(build_forwarding_settings(&app.url, "") + &routes)).await;
    let user = "U4af4980629b1a2c3d4e5f60718293a4b";
    for batch in 0..6 {
        let build_event = |index: usize| {
            let id = format!("{batch}-{index}{}", "x".repeat(index * 37 % 900));
            build_line_text_event(&id, if index.is_multiple_of(3) { "this stays" } else { user })
        };
        gateway
            .create_sender("line")
            .send_expecting_ack(build_line_batch(&(0..60).map(build_event).collect::<Vec<_>>()))
            .await;
    }
    gateway.wait_until_drained().await;
    assert_eq!(
        run_json_command(&gateway, &format!("erase --contact {user} --yes")).await["done"],
        240
    );
    assert!(!gateway.has_text_on_disk(user) && gateway.has_text_on_disk("this stays"));
}
