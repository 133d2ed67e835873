//! A store written by one release opens without data loss in every later release.

use std::fs;
use std::path::PathBuf;

use hookonce_store::FORMAT_VERSION;
use hookonce_testkit::get_repository_path;
use hookonce_testkit::servers::Postgres;
use serde_json::{Value, json};

use crate::support::*;

/// Each of these formats has fixtures in `tests/stores`.
const RELEASED_FORMATS: [usize; 1] = [1];

/// The fixtures were written with these settings, which can therefore be extended but not changed.
fn build_fixture_settings() -> String {
    let routes = r#"
        [destinations.queue]
        type = "pull"
        [routes]
        wallet = { from = "shop", to = "queue", balance = 'event.data.amount', body = '["delta", delta]' }
        order = { from = "shop", to = "queue", once = 'event.data.id', body = '["order", event.data.id]' }
        broken = { from = "line", to = "queue", once = 'event.absent' }
    "#;
    format!("keep = {{ bodies = '36500d', keys = '36500d' }}\n{}{routes}", build_source_settings())
}

fn get_fixture_path(format: usize, file: &str) -> PathBuf {
    get_repository_path(&format!("tests/stores/format-{format}/{file}"))
}

/// Acknowledges all pending deliveries, and returns the id and body of each.
async fn consume_deliveries(gateway: &Gateway) -> Vec<(Value, Value)> {
    let mut deliveries = Vec::new();
    loop {
        let leased = gateway.post_json("/api/pull/queue/lease", json!({"max": 1})).await;
        let Some(delivery) = leased["deliveries"].get(0) else { return deliveries };
        gateway.post_json("/api/pull/queue/ack", json!({"leases": [delivery["lease"]]})).await;
        deliveries.push((delivery["id"].clone(), delivery["body"].clone()));
    }
}

/// Creates deliveries that are delivered, pending, blocked behind another, and dead.
async fn populate_store(gateway: &Gateway) {
    let shop = gateway.create_sender("shop");
    shop.send_expecting_ack(build_order_event("a", 5, 100)).await;
    consume_deliveries(gateway).await;
    shop.send_expecting_ack(build_order_event("a", 6, 130)).await;
    shop.send_expecting_ack(build_order_event("b", 1, 40)).await;
    gateway
        .create_sender("line")
        .send_expecting_ack(build_line_batch(&[build_line_text_event("1", "สวัสดี")]))
        .await;
}

async fn verify_continued_processing(gateway: &Gateway) -> Vec<(Value, Value)> {
    for event in [
        build_order_event("a", 5, 100),
        build_order_event("a", 4, 999),
        build_order_event("a", 7, 200),
    ] {
        gateway.create_sender("shop").send_expecting_ack(event).await;
    }
    for outcome in ["duplicate", "stale", "accepted"] {
        assert_eq!(gateway.get_metric("events_total", outcome).await, 1, "{outcome}");
    }
    assert_eq!(gateway.list_items("/api/events").await.len(), 6);
    let dead = &gateway.list_items("/api/deliveries?state=dead").await[0];
    assert!(
        gateway
            .get_json(&format!("/api/events/{}", dead["event"]))
            .await
            .to_string()
            .contains("สวัสดี")
    );
    let mut delivered = consume_deliveries(gateway).await;
    delivered.sort_by_key(|(_, body)| body.to_string());
    let bodies: Vec<_> = delivered.iter().map(|(_, body)| body.as_str().unwrap()).collect();
    assert_eq!(
        bodies,
        [r#"["delta",30]"#, r#"["delta",40]"#, r#"["delta",70]"#, r#"["order","b"]"#]
    );
    delivered
}

fn create_embedded_gateway(format: usize) -> Gateway {
    let gateway = Gateway::new_stopped(&build_fixture_settings());
    fs::create_dir(gateway.resolve_path("hookonce-data")).unwrap();
    fs::copy(
        get_fixture_path(format, "hookonce.db"),
        gateway.resolve_path("hookonce-data/hookonce.db"),
    )
    .unwrap();
    gateway
}

/// Also returns the name of the gateway's database.
fn create_postgres_gateway(format: Option<usize>) -> (Gateway, String) {
    let server = Postgres::get_shared();
    let database = Postgres::get_shared().create_database();
    if let Some(format) = format {
        server.execute_sql(
            &database,
            &fs::read_to_string(get_fixture_path(format, "postgres.sql")).unwrap(),
        );
    }
    (
        Gateway::new_stopped(&format!(
            "store = '{}'\n{}",
            server.get_url(&database),
            build_fixture_settings()
        )),
        database,
    )
}

#[tokio::test]
async fn store_of_every_released_format_behaves_like_new_store() {
    let mut new = Gateway::start(&build_fixture_settings()).await;
    populate_store(&new).await;
    new.restart().await;
    let expected = verify_continued_processing(&new).await;
    for format in RELEASED_FORMATS {
        for mut old in [create_embedded_gateway(format), create_postgres_gateway(Some(format)).0] {
            old.restart().await;
            assert_eq!(verify_continued_processing(&old).await, expected, "format {format}");
        }
    }
}

/// Otherwise a change to a released script would pass, since no fixture touches every table.
#[tokio::test]
async fn migrated_store_has_same_schema_as_new_store() {
    let read_schema = async |mut gateway: Gateway| -> Vec<String> {
        gateway.restart().await;
        gateway.stop_process().await;
        let select_schema = "SELECT group_concat(sql, ';' ORDER BY name) FROM sqlite_schema";
        let text: String =
            gateway.open_database().query_one(select_schema, [], |row| row.get(0)).unwrap();
        text.split(';').map(String::from).collect()
    };
    assert_eq!(
        read_schema(create_embedded_gateway(1)).await,
        read_schema(Gateway::new_stopped(&build_fixture_settings())).await
    );
}

#[tokio::test]
async fn store_of_newer_format_is_rejected_unmodified() {
    let gateway = create_embedded_gateway(1);
    let file = gateway.resolve_path("hookonce-data/hookonce.db");
    let newer = FORMAT_VERSION as i64 + 1;
    gateway.open_database().pragma_update(None, "user_version", newer).unwrap();
    let before = fs::read(&file).unwrap();
    assert!(
        gateway.run_command(&["serve"]).await.expect_failure().contains("run a newer Hookonce")
    );
    assert!(fs::read(&file).unwrap() == before);

    let (gateway, database) = create_postgres_gateway(Some(1));
    let server = Postgres::get_shared();
    server.execute_sql(&database, &format!("UPDATE hookonce.format SET version = {newer}"));
    let before = server.dump_database(&database);
    assert!(
        gateway.run_command(&["serve"]).await.expect_failure().contains("run a newer Hookonce")
    );
    assert_eq!(server.dump_database(&database), before);
}

#[tokio::test]
async fn store_with_another_schema_digest_is_rejected_untouched() {
    let (on_postgres, database) = create_postgres_gateway(None);
    for mut gateway in [Gateway::new_stopped(&build_fixture_settings()), on_postgres] {
        gateway.restart().await;
        gateway.stop_process().await;
        let update = "UPDATE facts SET value = 'other' WHERE name = 'schema_digest'";
        execute_in_store(&gateway, &database, update);
        for command in ["serve", "check"] {
            assert!(
                gateway
                    .run_command(&[command])
                    .await
                    .expect_failure()
                    .contains("schema digest `other`")
            );
        }
    }
}

/// Runs `statements` in the gateway's embedded store if it has one, and otherwise in `database`.
fn execute_in_store(gateway: &Gateway, database: &str, statements: &str) -> String {
    if !gateway.resolve_path("hookonce-data").exists() {
        return Postgres::get_shared()
            .execute_sql(database, &format!("SET search_path = hookonce; {statements}"));
    }
    let connection = gateway.open_database();
    if !statements.starts_with("SELECT") {
        return connection.execute_batch(statements).map(|()| String::new()).unwrap();
    }
    let mut select = connection.prepare(statements).unwrap();
    let rows = select.query_map([], |row| row.get::<_, String>(0)).unwrap();
    rows.map(Result::unwrap).collect::<Vec<_>>().join("\n")
}

#[tokio::test]
async fn format_1_reason_texts_are_migrated_to_codes() {
    let history = json!([
        {"at_ms": 1, "took_ms": 1, "status": 400, "detail": "its batch was refused, so it is sent alone: bad", "unknown": true},
        {"at_ms": 2, "took_ms": 0, "detail": "Meta may have it already (unknown outcomes: 1), and counts every copy"},
        {"at_ms": 3, "took_ms": 0, "detail": "Meta may have it already (unknown outcomes: 12), and counts every copy"},
    ]);
    let statements = format!(
        "UPDATE ended SET state = 'discarded', reason = 'applied by hand' WHERE route = 'wallet';
         UPDATE ended SET reason = 'dry run: nothing was sent' WHERE route = 'order';
         UPDATE owed SET unknown_outcomes = 12, history = '{history}' WHERE route = 'order';
         UPDATE owed SET history = '[{{\"at_ms\":1,\"took_ms\":1,\"status\":502}}]' WHERE delta = 40;
         UPDATE events SET outcome = 'quarantined', reason = 'it may be a replay: event 1 had the same signed content' WHERE source = 'line';
         INSERT INTO calls (seq, source, name_key, key, refusals, path, content, state, doubts, attempts, detail, created_ms, changed_ms, expires_ms)
             SELECT seq, 'pay', key, 'k', 0, '/', 'c', 'refused', 0, 1, detail, 0, 0, 0 FROM (SELECT CAST('k' AS BLOB) AS key) AS k,
             (SELECT 901 AS seq, 'HTTP 402 low_balance, request_id req_1' AS detail UNION ALL SELECT 902, 'HTTP 422 bad bank'
              UNION ALL SELECT 903, 'HTTP 400, request_id req_2') AS details"
    );
    let (on_postgres, database) = create_postgres_gateway(Some(1));
    for (mut gateway, blob_type) in [(create_embedded_gateway(1), "BLOB"), (on_postgres, "BYTEA")] {
        execute_in_store(&gateway, &database, &statements.replace("BLOB", blob_type));
        gateway.run_command(&["check"]).await.expect_success();
        gateway.restart().await;

        let deliveries = gateway.list_items("/api/deliveries").await;
        let find = |route: &str, state: &str| {
            deliveries
                .iter()
                .rev()
                .find(|delivery| delivery["route"] == route && delivery["state"] == state)
                .unwrap()
        };
        assert_eq!(find("wallet", "discarded")["reason_code"], "applied_by_hand");
        assert_eq!(find("order", "delivered")["reason_code"], "dry_run");
        assert_eq!(find("wallet", "pending")["unknown_outcomes"], 1);
        let detail =
            gateway.get_json(&format!("/api/deliveries/{}", find("order", "pending")["seq"])).await;
        let codes: Vec<_> =
            detail["history"].as_array().unwrap().iter().map(|attempt| &attempt["code"]).collect();
        assert_eq!(json!(codes), json!(["batch_rejected", null, {"resend_held": 12}]));
        let reroute = gateway.run_command(&["reroute", "--state", "quarantined", "--yes"]).await;
        assert!(reroute.expect_failure().contains("only by its number"));
        let rejections = "SELECT coalesce(rejection_status || ':' || rejection_code, 'none') FROM calls ORDER BY seq";
        assert_eq!(
            execute_in_store(&gateway, &database, rejections),
            "402:low_balance\n422:bad bank\nnone"
        );
    }
}

#[tokio::test]
async fn key_expression_that_changes_together_with_the_upgrade_is_rejected() {
    for gateway in [create_embedded_gateway(1), create_postgres_gateway(Some(1)).0] {
        gateway.edit_settings(|text| text.replace("'event.?data.id'", "'sha256(event.data.id)'"));
        for command in ["check", "serve"] {
            assert!(
                gateway
                    .run_command(&[command])
                    .await
                    .expect_failure()
                    .contains("`object` of source `shop`")
            );
        }
    }
}

/// Every write transaction of a format 1 node begins by reading this sequence.
#[tokio::test]
async fn running_node_of_format_1_cannot_write_after_the_migration() {
    let (mut gateway, database) = create_postgres_gateway(Some(1));
    let old_node =
        hookonce_sql::postgres::open_connection(&Postgres::get_shared().get_url(&database))
            .await
            .unwrap();
    let begin_write =
        async || old_node.batch_execute("SELECT last_value FROM hookonce.last_seq").await;
    begin_write().await.unwrap();
    gateway.restart().await;
    begin_write().await.unwrap_err();
}

#[tokio::test]
#[ignore = "run it when a format is released, and commit what it writes"]
async fn write_the_fixtures_of_this_format() {
    fs::create_dir(get_fixture_path(FORMAT_VERSION, "")).expect("a format's fixtures never change");
    let (on_postgres, database) = create_postgres_gateway(None);
    let mut gateways = [Gateway::new_stopped(&build_fixture_settings()), on_postgres];
    for gateway in &mut gateways {
        gateway.restart().await;
        populate_store(gateway).await;
        assert!(gateway.stop_process().await.success());
    }
    let file = gateways[0].resolve_path("hookonce-data/hookonce.db");
    fs::copy(file, get_fixture_path(FORMAT_VERSION, "hookonce.db")).unwrap();
    fs::write(
        get_fixture_path(FORMAT_VERSION, "postgres.sql"),
        Postgres::get_shared().dump_database(&database),
    )
    .unwrap();
}
