//! Discarding, rerouting and rendering again.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use hookonce_testkit::proxy::{LostMessage, start_proxy};
use serde_json::json;

use super::*;

on_both_stores!(
    delta_with_lost_commit_response_cannot_be_discarded_as_not_applied,
    manually_applied_delta_keeps_its_amount_when_earlier_delta_is_discarded,
    discarding_an_unordered_credit_corrects_its_reversal,
    reroute_of_discarded_credit_requires_confirmation,
    quarantined_event_is_not_rerouted_through_one_route,
    wrong_body_is_rendered_again_unless_an_outcome_is_unknown,
);

async fn delta_with_lost_commit_response_cannot_be_discarded_as_not_applied(backend: StoreBackend) {
    for dialect in [Dialect::Postgres, Dialect::MySql] {
        let books = WalletDatabase::new(dialect);
        let lost_response_count = Arc::new(AtomicUsize::new(0));
        let url = start_proxy(
            &books.database.get_url(),
            LostMessage::Response,
            lost_response_count.clone(),
        )
        .await;
        let settings = build_source_settings()
            + &books.build_settings("retry = []").replace(&books.database.get_url(), &url);
        let ledger = LedgerFixture {
            gateway: backend.start_gateway(&settings).await,
            wallet_database: books,
        };
        ledger.apply_state("w2-first", 1, 1).await;
        lost_response_count.store(usize::MAX, Ordering::SeqCst);
        ledger.apply_state("w1-a", 1, 500).await;
        let dead = ledger.gateway.list_items("/api/deliveries?state=dead").await.remove(0);
        let discard = format!("discard {} --not-applied", dead["seq"]);
        assert!(
            ledger
                .run_command_line(&format!("deliveries {}", dead["seq"]))
                .await
                .expect_success()
                .contains("outcome unknown")
        );
        assert!(
            ledger
                .run_command_line("objects w1-a")
                .await
                .expect_success()
                .contains("after an unknown outcome")
        );
        assert!(
            ledger.run_command_line(&discard).await.expect_failure().contains("unknown outcome")
        );

        lost_response_count.store(0, Ordering::SeqCst);
        assert!(
            ledger.run_command_line(&discard).await.expect_failure().contains("has its receipt")
        );
        ledger.run_command_line(&format!("reroute {} --yes", dead["event"])).await.expect_success();
        ledger.run_command_line(&format!("retry {}", dead["seq"])).await.expect_success();
        ledger.assert_healthy_total(501).await;
    }
}

async fn manually_applied_delta_keeps_its_amount_when_earlier_delta_is_discarded(
    backend: StoreBackend,
) {
    let ledger = LedgerFixture::start_with_defaults(backend, Dialect::Sqlite).await;
    ledger.run_command_line("pause books").await.expect_success();
    ledger.send_state("w1-a", 1, 500).await;
    ledger.send_state("w1-a", 2, 700).await;
    let pending = ledger.list_seqs("pending").await;
    ledger.wallet_database.database.execute_sql("UPDATE wallets SET minor = 200 WHERE name = 'w1'");
    ledger
        .run_command_line(&format!("discard {} --not-applied", pending[0]))
        .await
        .expect_success();
    ledger.run_command_line(&format!("discard {} --applied", pending[1])).await.expect_success();
    ledger.run_command_line("resume books").await.expect_success();
    ledger.assert_healthy_total(700).await;
    ledger.send_state("w1-a", 3, 0).await;
    ledger.assert_healthy_total(0).await;
}

async fn discarding_an_unordered_credit_corrects_its_reversal(backend: StoreBackend) {
    let ledger =
        LedgerFixture::start_with_route_keys(backend, Dialect::Sqlite, "ordered = false").await;
    let discard_credit = async || {
        let credit = ledger.list_seqs("pending").await.remove(0);
        ledger.run_command_line(&format!("discard {credit} --not-applied")).await.expect_success();
    };
    ledger.run_command_line("pause books").await.expect_success();
    ledger.send_state("w1-a", 1, 500).await;
    ledger.send_state("w1-a", 2, 0).await;
    discard_credit().await;
    assert_eq!(ledger.list_seqs("pending").await, [""; 0]);
    ledger.run_command_line("resume books").await.expect_success();

    ledger.reject_delta(500);
    ledger.send_state("w1-b", 1, 500).await;
    ledger.send_state("w1-b", 2, 0).await;
    wait_until("the reversal overtakes", async || ledger.list_seqs("delivered").await.len() == 1)
        .await;
    ledger.run_command_line("pause books").await.expect_success();
    ledger.wallet_database.database.execute_sql("DROP TRIGGER reject_delta");
    discard_credit().await;
    ledger.run_command_line("resume books").await.expect_success();
    ledger.assert_healthy_total(0).await;
}

async fn reroute_of_discarded_credit_requires_confirmation(backend: StoreBackend) {
    let ledger = LedgerFixture::start_with_defaults(backend, Dialect::Sqlite).await;
    ledger.run_command_line("pause books").await.expect_success();
    ledger.send_state("w1-a", 1, 500).await;
    let credit = ledger.gateway.list_items("/api/deliveries").await.remove(0);
    let discarded = ledger
        .run_command_line(&format!("discard {} --not-applied", credit["seq"]))
        .await
        .expect_success();
    assert!(discarded.contains("or a reroute, issues the difference"), "{discarded}");
    ledger.run_command_line("resume books").await.expect_success();
    let reroute = format!("reroute {}", credit["event"]);
    for command in [&*reroute, "reroute --source shop --yes"] {
        assert!(
            ledger.run_command_line(command).await.expect_failure().contains("would issue +500")
        );
    }
    ledger.assert_healthy_total(0).await;
    ledger.run_command_line(&format!("{reroute} --yes")).await.expect_success();
    ledger.assert_healthy_total(500).await;
}

async fn quarantined_event_is_not_rerouted_through_one_route(backend: StoreBackend) {
    let other_route = build_route("log", "shop", "books") + "body = '{}'\nsql = 'SELECT 1'";
    let ledger = LedgerFixture::start_with_route_keys(backend, Dialect::Sqlite, &other_route).await;
    ledger.replace_in_settings("[sources.line]", "check = 'false'\n[sources.line]");
    ledger.run_command_line("reload").await.expect_success();
    ledger.send_state("w1-a", 1, 500).await;
    ledger.replace_in_settings("check = 'false'", "");
    ledger.run_command_line("reload").await.expect_success();
    let event = &ledger.gateway.list_items("/api/events").await[0]["seq"];
    assert!(
        ledger
            .run_command_line(&format!("reroute {event} --route log"))
            .await
            .expect_failure()
            .contains("without `--route`")
    );
    ledger.assert_needs_attention().await;
    ledger.run_command_line(&format!("reroute {event}")).await.expect_success();
    ledger.assert_healthy_total(500).await;
    assert_eq!(ledger.list_seqs("delivered").await.len(), 2);
}

async fn wrong_body_is_rendered_again_unless_an_outcome_is_unknown(backend: StoreBackend) {
    let app = MockApp::start_with_status(422).await;
    let settings = build_source_settings()
        + &build_http_destination("app", &app.receiver.url)
        + "retry = []\n"
        + &build_route("points", "shop", "app")
        + "balance = 'event.data.amount'\nbody = '{\"detla\": delta, \"total\": total}'";
    let gateway = backend.start_gateway(&settings).await;
    for (object, status) in [("rejected", 422), ("unknown", 500)] {
        app.set_status(status);
        gateway.create_sender("shop").send_expecting_ack(build_order_event(object, 1, 500)).await;
        gateway.wait_until_drained().await;
    }
    gateway.create_sender("shop").send_expecting_ack(build_order_event("rejected", 2, 700)).await;
    let seqs = collect_field(&gateway.list_items("/api/deliveries").await, "seq");
    app.set_status(200);
    gateway.edit_settings(|text| text.replace("detla", "delta"));
    run_command_line(&gateway, "reload").await.expect_success();
    let error =
        run_command_line(&gateway, &format!("retry {} --render", seqs[1])).await.expect_failure();
    assert!(error.contains("unknown outcome"), "{error}");
    run_command_line(&gateway, &format!("retry {} {} --render", seqs[2], seqs[0]))
        .await
        .expect_success();

    let received = app.receiver.wait_for_requests(4).await;
    assert_eq!(received[2].get_header("webhook-id"), received[0].get_header("webhook-id"));
    assert_eq!(received[2].parse_json(), json!({"delta": 500, "total": 500}));
    assert_eq!(received[3].parse_json(), json!({"delta": 200, "total": 700}));
}

#[tokio::test]
async fn pulled_delivery_is_not_rendered_again() {
    let gateway =
        Gateway::start(&(build_source_settings() + &build_pull_settings("queue", "shop"))).await;
    gateway.create_sender("shop").send_expecting_ack(build_order_event("a", 1, 1)).await;
    let leased = gateway.post_json("/api/pull/queue/lease", json!({"max": 1})).await;
    gateway
        .post_json("/api/pull/queue/release", json!({"leases": [leased["deliveries"][0]["lease"]]}))
        .await;
    assert!(
        run_command_line(&gateway, "retry --state pending --render --yes")
            .await
            .expect_failure()
            .contains("unknown outcome")
    );
}
