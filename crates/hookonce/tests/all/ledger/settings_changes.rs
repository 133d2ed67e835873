//! Settings changes, planned against the store's history.

use super::*;

on_both_stores!(
    changed_key_expression_is_rejected_everywhere_until_it_is_accepted,
    equivalent_expression_is_no_change,
    accepted_version_change_drops_the_stored_versions,
    retiring_a_destination_subtracts_its_outstanding_deltas,
    route_that_is_added_again_as_empty_starts_from_zero,
    renaming_twice_keeps_outstanding_deliveries,
    reload_reports_changes_or_rejection_cause,
);

const ORDER_ROUTE: &str = "[routes.order]\nfrom = 'shop'\nto = 'books'\nonce = 'event.data.id'\nbody = '{}'\nsql = \"UPDATE wallets SET minor = minor + 1 WHERE name = 'w9'\"\n";
const PLAIN_ROUTE: &str =
    "[routes.log]\nfrom = 'shop'\nto = 'books'\nbody = '{}'\nsql = 'SELECT 1'\n";

async fn changed_key_expression_is_rejected_everywhere_until_it_is_accepted(backend: StoreBackend) {
    let mut ledger = LedgerFixture::start_with_route_keys(
        backend,
        Dialect::Sqlite,
        &format!("{ORDER_ROUTE}{PLAIN_ROUTE}"),
    )
    .await;
    ledger.apply_state("w1-a", 1, 500).await;
    for (old, new, subject) in [
        (
            "object = 'event.?data.id'",
            "object = 'sha256(event.data.id)'",
            "`object` of source `shop`",
        ),
        ("object = ", "kind = '\"order\"'\nobject = ", "`kind` of source `shop`"),
        ("id = 'event.id'", "id = 'sha256(event.id)'", "`id` of source `shop`"),
        (
            "version = 'event.data.version'",
            "version = 'event.data.amount'",
            "`version` of source `shop`",
        ),
        ("once = 'event.data.id'", "once = 'sha256(event.data.id)'", "`once` of route `order`"),
    ] {
        ledger.replace_in_settings(old, new);
        let doctor = ledger.run_command_line("doctor").await;
        assert!(doctor.code == 1 && doctor.stdout.contains(subject), "{doctor:?}");
        for command in ["check", "reload"] {
            let error = ledger.run_command_line(command).await.expect_failure();
            assert!(error.contains(subject) && error.contains("count twice"), "{error}");
        }
        ledger.replace_in_settings(new, old);
    }

    ledger.gateway.stop_process().await;
    ledger.replace_in_settings("once = 'event.data.id'", "once = 'sha256(event.data.id)'");
    let error = ledger.run_command_line("serve").await.expect_failure();
    ledger.add_top_level_line(extract_accepting_line(&error));
    ledger.gateway.restart().await;
    ledger.send_state("w1-a", 2, 500).await;
    ledger.assert_healthy_total(502).await;
    ledger.replace_in_settings("sha256(event.data.id)", "[event.data.id, 2]");
    assert!(
        ledger
            .run_command_line("reload")
            .await
            .expect_failure()
            .contains("`once` of route `order`")
    );
}

async fn equivalent_expression_is_no_change(backend: StoreBackend) {
    let ledger = LedgerFixture::start_with_route_keys(backend, Dialect::Sqlite, ORDER_ROUTE).await;
    ledger.apply_state("w1-a", 1, 500).await;
    ledger.replace_in_settings("'event.?data.id'", "'string(event.data[\"id\"])'");
    ledger.replace_in_settings("once = 'event.data.id'", "once = 'hook.object'");
    ledger.run_command_line("reload").await.expect_success();
    ledger.send_state("w1-a", 2, 500).await;
    ledger.assert_healthy_total(501).await;

    ledger.run_command_line("erase --object w1-a --yes").await.expect_success();
    ledger.replace_in_settings("'string(event.data[\"id\"])'", "\"string( event.data['id'] )\"");
    ledger.run_command_line("reload").await.expect_success();
    ledger.replace_in_settings("\"string( event.data['id'] )\"", "'event.data.id'");
    assert!(
        ledger.run_command_line("reload").await.expect_failure().contains("no stored body shows")
    );
}

#[tokio::test]
async fn expression_that_has_only_quarantined_events_can_be_corrected() {
    let mut ledger =
        LedgerFixture::start_with_defaults(StoreBackend::Embedded, Dialect::Sqlite).await;
    ledger.replace_in_settings("event.data.version", "event.data.vresion");
    ledger.gateway.restart().await;
    ledger.send_state("w1-a", 1, 500).await;
    ledger.replace_in_settings("vresion", "version");
    ledger.run_command_line("reload").await.expect_success();
    ledger.run_command_line("reroute --state quarantined --yes").await.expect_success();
    ledger.assert_healthy_total(500).await;
}

async fn accepted_version_change_drops_the_stored_versions(backend: StoreBackend) {
    let mut ledger = LedgerFixture::start_with_defaults(backend, Dialect::Sqlite).await;
    let time_version = "version = 'timestamp(\"2027-01-01T00:00:00Z\")'";
    ledger.replace_in_settings("version = 'event.data.version'", time_version);
    ledger.run_command_line("reload").await.expect_success();
    ledger.apply_state("w1-a", 1, 500).await;
    ledger.replace_in_settings(time_version, "version = 'event.data.version'");
    let error = ledger.run_command_line("reload").await.expect_failure();
    ledger.add_top_level_line(extract_accepting_line(&error));
    ledger.run_command_line("reload").await.expect_success();
    ledger.send_state("w1-a", 3, 0).await;
    ledger.assert_healthy_total(0).await;
    ledger.gateway.restart().await;
    ledger.send_state("w1-a", 2, 500).await;
    ledger.assert_healthy_total(0).await;
}

async fn retiring_a_destination_subtracts_its_outstanding_deltas(backend: StoreBackend) {
    let ledger = LedgerFixture::start_with_defaults(backend, Dialect::Sqlite).await;
    ledger.apply_state("w2-applied", 1, 40).await;
    ledger.run_command_line("pause books").await.expect_success();
    ledger.send_state("w1-a", 1, 500).await;
    ledger.replace_in_settings("destinations.books", "destinations.ledger");
    ledger.replace_in_settings("to = 'books'", "to = 'ledger'");
    ledger.add_top_level_line("retired = ['destinations.books']");
    assert!(
        ledger
            .run_command_line("reload")
            .await
            .expect_success()
            .contains("subtracted from their balances")
    );
    ledger.send_state("w1-a", 2, 0).await;
    ledger.send_state("w2-applied", 2, 30).await;
    ledger.assert_healthy_total(30).await;
}

#[tokio::test]
async fn destination_with_a_delta_of_unknown_outcome_cannot_be_retired() {
    let app = MockApp::start_with_status(504).await;
    let build_settings = |name| {
        build_source_settings()
            + &build_http_destination(name, &app.receiver.url)
            + "retry = []\n"
            + &build_route("points", "shop", name)
            + "balance = 'event.data.amount'"
    };
    let gateway = Gateway::start(&build_settings("old")).await;
    gateway.create_sender("shop").send_expecting_ack(build_order_event("a", 1, 500)).await;
    gateway.wait_until_drained().await;
    gateway.write_settings(&format!("retired = ['destinations.old']\n{}", build_settings("new")));
    assert!(
        run_command_line(&gateway, "reload").await.expect_failure().contains("unknown outcome")
    );
}

#[tokio::test]
async fn balance_route_that_moves_without_receipts_pauses_its_new_destination() {
    let app = MockReceiver::start_server().await;
    let build_settings = |to| {
        build_source_settings()
            + &build_http_destination("a", &app.url)
            + &build_http_destination("b", &app.url)
            + &build_route("points", "shop", to)
            + "balance = 'event.data.amount'"
    };
    let gateway = Gateway::start(&build_settings("a")).await;
    gateway.create_sender("shop").send_expecting_ack(build_order_event("o", 1, 500)).await;
    gateway.wait_until_drained().await;
    gateway.write_settings(&build_settings("b"));
    assert!(
        run_command_line(&gateway, "reload")
            .await
            .expect_success()
            .contains("destination `b` is paused")
    );
    assert_eq!(run_command_line(&gateway, "status --check").await.code, 3);
}

async fn route_that_is_added_again_as_empty_starts_from_zero(backend: StoreBackend) {
    for emptied_receipts in ["id LIKE 'none'", "1 = 1"] {
        let mut ledger =
            LedgerFixture::start_with_route_keys(backend, Dialect::Sqlite, ORDER_ROUTE).await;
        ledger.apply_state("w1-a", 1, 500).await;
        let original =
            std::fs::read_to_string(ledger.gateway.resolve_path("hookonce.toml")).unwrap();
        let without_routes = original.split("[routes.wallet]").next().unwrap();
        ledger.gateway.edit_settings(|_| {
            format!("retired = ['routes.wallet', 'routes.order']\n{without_routes}")
        });
        ledger.run_command_line("reload").await.expect_success();
        ledger.wallet_database.database.execute_sql(&format!(
            "UPDATE wallets SET minor = 0; DELETE FROM hookonce_receipts WHERE {emptied_receipts}"
        ));

        ledger
            .gateway
            .edit_settings(|_| original.replace("to = 'books'", "to = 'books'\nstart = 'empty'"));
        ledger.gateway.restart().await;
        ledger.send_state("w1-a", 2, 500).await;
        ledger.assert_healthy_total(501).await;
        ledger.gateway.restart().await;
        ledger.send_state("w1-a", 3, 0).await;
        ledger.assert_healthy_total(1).await;
    }
}

async fn renaming_twice_keeps_outstanding_deliveries(backend: StoreBackend) {
    let ledger = LedgerFixture::start_with_defaults(backend, Dialect::Sqlite).await;
    ledger.replace_in_settings("[routes.wallet]", "[routes.second]\nrenamed_from = 'wallet'");
    ledger.replace_in_settings("[sources.shop]", "[sources.store]\nrenamed_from = 'shop'");
    ledger.replace_in_settings("from = 'shop'\nto", "from = 'store'\nto");
    ledger.run_command_line("reload").await.expect_success();
    ledger
        .gateway
        .create_sender("store")
        .send_expecting_ack(build_order_event("w2-b", 1, 40))
        .await;
    ledger.gateway.wait_until_drained().await;
    ledger.run_command_line("pause books").await.expect_success();
    ledger
        .gateway
        .create_sender("store")
        .send_expecting_ack(build_order_event("w1-a", 1, 500))
        .await;
    ledger.replace_in_settings("routes.second", "routes.third");
    ledger.replace_in_settings("sources.store", "sources.market");
    ledger.replace_in_settings("from = 'store'", "from = 'market'");
    ledger.run_command_line("reload").await.expect_success();
    ledger.run_command_line("resume books").await.expect_success();
    ledger.run_command_line("replay --destination books --yes").await.expect_success();
    ledger.run_command_line("reroute --state accepted --yes").await.expect_success();
    ledger.assert_healthy_total(540).await;
    assert_eq!(ledger.gateway.list_items("/api/routes/third/effects").await.len(), 2);
}

async fn reload_reports_changes_or_rejection_cause(backend: StoreBackend) {
    let ledger = LedgerFixture::start_with_defaults(backend, Dialect::Sqlite).await;
    assert!(
        ledger.run_command_line("reload").await.expect_success().contains("nothing has changed")
    );
    ledger.replace_in_settings("minor + :delta", "minor + 2 * :delta");
    ledger.gateway.edit_settings(|text| text + PLAIN_ROUTE);
    let changes = ledger.run_command_line("reload").await.expect_success();
    assert!(changes.ends_with("  added routes.log\n  changed routes.wallet\n"), "{changes}");

    for (invalid_line, cause) in [("when = 'event.'\n", "`when`"), ("when = '\n", "not valid TOML")]
    {
        ledger.gateway.edit_settings(|text| text + invalid_line);
        ledger.gateway.send_signal("HUP");
        wait_until("status shows it", async || {
            ledger.run_command_line("status").await.expect_success().contains(cause)
        })
        .await;
        assert!(ledger.assert_needs_attention().await.contains("reload was rejected"));
        let rejected = ledger.run_command_line("reload").await;
        assert!(rejected.code == 1 && rejected.stderr.contains(cause), "{rejected:?}");
        ledger.replace_in_settings(invalid_line, "");
        ledger.run_command_line("reload").await.expect_success();
    }
    ledger.send_state("w1-a", 1, 500).await;
    ledger.assert_healthy_total(1000).await;
}

#[tokio::test]
async fn check_changes_nothing_and_warns_of_integer_division() {
    let mut ledger =
        LedgerFixture::start_with_defaults(StoreBackend::Embedded, Dialect::Sqlite).await;
    ledger.apply_state("w1-a", 1, 500).await;
    ledger.gateway.kill_process();
    let read_store = || {
        ["", "-wal"].map(|suffix| {
            std::fs::read(
                ledger.gateway.resolve_path(&format!("hookonce-data/hookonce.db{suffix}")),
            )
            .unwrap()
        })
    };
    let before = read_store();
    ledger.replace_in_settings("'event.data.amount'", "'event.data.amount / 100'");
    let check = ledger.run_command_line("check").await;
    assert!(check.code == 0 && check.stderr.contains("int_div"), "{check:?}");
    assert!(read_store() == before);

    let new = Gateway::new_stopped(&build_source_settings());
    run_command_line(&new, "check").await.expect_success();
    assert!(!new.resolve_path("hookonce-data").exists());
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn nodes_must_agree_on_sql_but_not_on_formatting() {
    let books = WalletDatabase::new(Dialect::Sqlite);
    let settings = StoreBackend::Postgres.create_store_setting()
        + &build_source_settings()
        + &books.build_settings("");
    let first = Gateway::start(&settings).await;
    let _reformatted =
        Gateway::start(&settings.replace("event.data.version", "(event.data.version)")).await;
    assert!(first.is_ready().await);
    let _changed = Gateway::start(&settings.replace("minor + :delta", "minor - :delta")).await;
    assert!(!first.is_ready().await);
    wait_until("status says so", async || {
        run_command_line(&first, "status").await.expect_success().contains("with 503")
    })
    .await;
}

#[tokio::test]
async fn setting_that_a_key_depends_on_is_rejected_only_if_it_changes_the_key() {
    let order_route = ORDER_ROUTE.replace("'event.data.id'", "'[hook.type, sha256(event.data)]'");
    let ledger =
        LedgerFixture::start_with_route_keys(StoreBackend::Embedded, Dialect::Sqlite, &order_route)
            .await;
    ledger.apply_state("w1-a", 1, 500).await;
    for (line, is_rejected) in
        [("type = '\"other\"'", true), ("redact = ['amount']", true), ("redact = ['email']", false)]
    {
        ledger.replace_in_settings("id = 'event.id'", &format!("id = 'event.id'\n{line}"));
        let reload = ledger.run_command_line("reload").await;
        assert_eq!(reload.stderr.contains("`once` of route `order`"), is_rejected, "{reload:?}");
        ledger.replace_in_settings(line, "");
    }
}

#[tokio::test]
async fn balance_route_cannot_orphan_its_objects_or_outstanding_deltas() {
    let mut ledger = LedgerFixture::start_with_route_keys(
        StoreBackend::Embedded,
        Dialect::Sqlite,
        "[destinations.queue]\ntype = 'pull'",
    )
    .await;
    ledger.replace_in_settings("object = ", "kind = '\"order\"'\nobject = ");
    ledger.gateway.restart().await;
    ledger.run_command_line("pause books").await.expect_success();
    ledger.send_state("w1-a", 1, 500).await;
    ledger.replace_in_settings("to = 'books'", "to = 'books'\nkind = 'other'");
    assert!(
        ledger
            .run_command_line("reload")
            .await
            .expect_failure()
            .contains("`kind` of route `wallet`")
    );
    ledger.replace_in_settings("to = 'books'\nkind = 'other'", "to = 'queue'");
    ledger.replace_in_settings("sql = \"UPDATE", "# \"UPDATE");
    assert!(
        ledger
            .run_command_line("reload")
            .await
            .expect_failure()
            .contains("cannot leave destination `books`")
    );
}

#[tokio::test]
async fn retiring_destination_corrects_reversal_applied_before_its_credit() {
    let ledger = LedgerFixture::start_with_route_keys(
        StoreBackend::Embedded,
        Dialect::Sqlite,
        "ordered = false",
    )
    .await;
    ledger.reject_delta(500);
    ledger.send_state("w1-a", 1, 500).await;
    ledger.send_state("w1-a", 2, 0).await;
    wait_until("the reversal overtakes", async || ledger.list_seqs("delivered").await.len() == 1)
        .await;
    ledger.run_command_line("pause books").await.expect_success();
    ledger.wallet_database.database.execute_sql("DROP TRIGGER reject_delta");
    ledger.replace_in_settings("destinations.books", "destinations.ledger");
    ledger.replace_in_settings("to = 'books'", "to = 'ledger'");
    ledger.add_top_level_line("retired = ['destinations.books']");
    ledger.run_command_line("reload").await.expect_success();
    ledger.assert_healthy_total(0).await;
}
