//! Rollback of the store or the destination database to an earlier state.

use hookonce_testkit::servers::Postgres;

use super::*;

on_both_stores!(
    database_rollback_pauses_destination_until_repaired,
    another_database_of_the_same_name_pauses_and_resume_accepts_it,
    repair_lists_unrecoverable_effects_and_skips_manually_applied_amounts,
    manually_applied_delivery_is_not_reapplied_after_restore,
    restore_names_a_balance_route_without_receipts_and_holds_its_reversal,
);

impl LedgerFixture {
    async fn save_store(&mut self) {
        self.gateway.stop_process().await;
        copy_directory(
            &self.gateway.resolve_path("hookonce-data"),
            &self.gateway.resolve_path("saved"),
        );
        self.gateway.restart().await;
    }

    /// Leaves the gateway stopped.
    fn roll_back_store(&mut self) {
        self.gateway.kill_process();
        copy_directory(
            &self.gateway.resolve_path("saved"),
            &self.gateway.resolve_path("hookonce-data"),
        );
    }

    fn delete_store(&mut self) {
        self.gateway.kill_process();
        std::fs::remove_dir_all(self.gateway.resolve_path("hookonce-data")).unwrap();
    }

    fn save_database(&self) {
        self.wallet_database.database.execute_sql(
            "CREATE TABLE saved_wallets AS SELECT * FROM wallets;
             CREATE TABLE saved_receipts AS SELECT * FROM hookonce_receipts",
        );
    }

    fn roll_back_database(&self) {
        self.wallet_database.database.execute_sql(
            "DELETE FROM wallets; INSERT INTO wallets SELECT * FROM saved_wallets;
             DELETE FROM hookonce_receipts; INSERT INTO hookonce_receipts SELECT * FROM saved_receipts",
        );
    }

    /// Replaces the gateway by one with a new store of the same kind, restored from `night.db`.
    async fn restore_backup(&mut self, backend: StoreBackend, settings: &str) -> String {
        self.gateway.kill_process();
        let restored = Gateway::new_stopped(&(backend.create_store_setting() + settings));
        let backup = self.gateway.resolve_path("night.db");
        let output =
            restored.run_command(&["restore", backup.to_str().unwrap()]).await.expect_success();
        self.gateway = restored;
        self.gateway.restart().await;
        output
    }

    async fn wait_until_paused(&self) {
        wait_until("it is paused", async || self.get_destination().await["state"] == "paused")
            .await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn deleted_or_rolled_back_store_still_applies_reversal() {
    for dialect in DIALECTS {
        let mut ledger = LedgerFixture::start_with_defaults(StoreBackend::Embedded, dialect).await;
        ledger.save_store().await;
        ledger.apply_state("w1-a", 1, 500).await;
        ledger.roll_back_store();
        ledger.gateway.restart().await;
        ledger.send_state("w1-a", 2, 0).await;
        ledger.assert_healthy_total(0).await;

        ledger.apply_state("w1-b", 1, 300).await;
        ledger.delete_store();
        ledger.gateway.restart().await;
        ledger.send_state("w1-b", 2, 0).await;
        ledger.assert_healthy_total(0).await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn store_restored_after_successor_has_run_recovers_from_receipts() {
    let mut ledger =
        LedgerFixture::start_with_defaults(StoreBackend::Embedded, Dialect::Sqlite).await;
    ledger.save_store().await;
    ledger.delete_store();
    ledger.gateway.restart().await;
    ledger.apply_state("w1-a", 1, 500).await;
    ledger.roll_back_store();
    ledger.gateway.restart().await;
    ledger.send_state("w1-a", 2, 0).await;
    ledger.assert_healthy_total(0).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn events_accepted_during_database_outage_are_replanned() {
    let status_route = build_route("state", "shop", "books")
        + "body = '{\"object\": hook.object, \"version\": hook.version}'\nsql = 'INSERT INTO states VALUES (:object, :version)'";
    let mut ledger = LedgerFixture::start_with_route_keys(
        StoreBackend::Embedded,
        Dialect::Sqlite,
        &status_route,
    )
    .await;
    ledger
        .wallet_database
        .database
        .execute_sql("CREATE TABLE states (object text, version integer)");
    ledger.save_store().await;
    for object in ["w1-reversed", "w2-raised", "w3-old", "w5-again"] {
        ledger.apply_state(object, 5, 500).await;
    }
    ledger.apply_state("w5-again", 6, 0).await;
    ledger.roll_back_store();
    let url = ledger.wallet_database.database.get_url();
    ledger.replace_in_settings(&url, "sqlite://missing.db");
    ledger.gateway.restart().await;
    ledger.send_state("w1-reversed", 6, 0).await;
    ledger.send_state("w2-raised", 6, 700).await;
    ledger.send_state("w3-old", 4, 100).await;
    ledger.send_state("w4-new", 1, 9).await;
    ledger.send_state("w5-again", 7, 500).await;

    ledger.replace_in_settings("sqlite://missing.db", &url);
    ledger.run_command_line("reload").await.expect_success();
    ledger.run_command_line("retry --state pending --yes").await;
    ledger.assert_healthy_total(700 + 500 + 9 + 500).await;
    assert_eq!(ledger.wallet_database.query_balances()["w2"], 700);
    assert_eq!(
        ledger
            .wallet_database
            .database
            .execute_sql("SELECT version FROM states WHERE object = 'w3-old'"),
        "5"
    );
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn postgres_store_rolled_back_under_running_node_recovers_from_receipts() {
    let server = Postgres::get_shared();
    let database = server.create_database();
    let books = WalletDatabase::new(Dialect::Sqlite);
    let settings = format!(
        "store = '{}'\n{}{}",
        server.get_url(&database),
        build_source_settings(),
        books.build_settings("")
    );
    let ledger = LedgerFixture { gateway: Gateway::start(&settings).await, wallet_database: books };
    server.execute_sql(&database, "CREATE TABLE saved_facts AS SELECT * FROM hookonce.facts");
    ledger.apply_state("w1-a", 1, 500).await;
    server.execute_sql(
        &database,
        "BEGIN; SELECT pg_advisory_xact_lock(x'686f6f6b6f6e6365'::bigint); SET LOCAL search_path = hookonce;
         DELETE FROM memory; DELETE FROM events; DELETE FROM bodies; DELETE FROM ended; DELETE FROM tallies;
         DELETE FROM facts; INSERT INTO facts SELECT * FROM public.saved_facts; COMMIT",
    );
    ledger.send_state("w1-a", 2, 0).await;
    wait_until("the credit is taken back", async || ledger.wallet_database.query_total() == 0)
        .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn gateways_that_share_a_database_start_without_reading_its_receipts() {
    let mut ledger =
        LedgerFixture::start_with_defaults(StoreBackend::Embedded, Dialect::Sqlite).await;
    let other_settings = (build_source_settings() + &ledger.wallet_database.build_settings(""))
        .replace("routes.wallet", "routes.other");
    let mut other = Gateway::start(&other_settings).await;
    ledger.gateway.restart().await;
    ledger.apply_state("w1-a", 1, 500).await;
    other.create_sender("shop").send_expecting_ack(build_order_event("w2-b", 1, 70)).await;
    other.wait_until_drained().await;

    // A scan would fail on this row, whose total is no integer.
    ledger
        .wallet_database
        .database
        .execute_sql("INSERT INTO hookonce_receipts (id, total) VALUES ('dlv_0', 'unreadable')");
    ledger.gateway.restart().await;
    other.restart().await;
    other.create_sender("shop").send_expecting_ack(build_order_event("w2-b", 2, 0)).await;
    other.wait_until_drained().await;
    ledger.send_state("w1-a", 2, 100).await;
    ledger.assert_healthy_total(100).await;

    ledger.delete_store();
    ledger.gateway.restart().await;
    ledger.send_state("w1-a", 3, 0).await;
    wait_until("the scan fails", async || {
        ledger.gateway.read_log().contains("attempts are failing")
            || ledger.list_seqs("pending").await.is_empty()
    })
    .await;
    assert_eq!(ledger.wallet_database.query_total(), 100, "only a new store reads the receipts");
    ledger.wallet_database.database.execute_sql("DELETE FROM hookonce_receipts WHERE id = 'dlv_0'");
    wait_until("it catches up", async || ledger.wallet_database.query_total() == 0).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn unordered_delta_that_the_store_lost_pauses_the_destination() {
    let mut ledger = LedgerFixture::start_with_route_keys(
        StoreBackend::Embedded,
        Dialect::Sqlite,
        "ordered = false",
    )
    .await;
    ledger.reject_delta(500);
    ledger.send_state("w1-a", 1, 500).await;
    ledger.send_state("w1-a", 2, 700).await;
    wait_until("the second delta overtakes", async || ledger.wallet_database.query_total() == 200)
        .await;
    ledger.delete_store();
    ledger.gateway.restart().await;
    ledger.wait_until_paused().await;
    assert!(ledger.assert_needs_attention().await.contains("lost a delta of route `wallet`"));
}

async fn database_rollback_pauses_destination_until_repaired(backend: StoreBackend) {
    for dialect in DIALECTS {
        let ledger = LedgerFixture::start_with_defaults(backend, dialect).await;
        ledger.apply_state("w2-kept", 1, 40).await;
        ledger.save_database();
        ledger.apply_state("w1-a", 1, 500).await;
        ledger.apply_state("w3-b", 1, 7).await;
        ledger.roll_back_database();
        ledger.send_state("w1-a", 2, 0).await;
        ledger.wait_until_paused().await;
        assert!(ledger.assert_needs_attention().await.contains("`hookonce repair books`"));

        let preview = ledger.run_command_line("repair books --preview").await.expect_success();
        assert!(preview.starts_with("2 effects") && preview.contains("w1-a"), "{preview}");
        assert!(ledger.run_command_line("repair books").await.expect_failure().contains("--yes"));
        assert_eq!(ledger.wallet_database.query_total(), 40);
        ledger.run_command_line("repair books --yes").await.expect_success();
        ledger.assert_healthy_total(47).await;
    }
}

async fn another_database_of_the_same_name_pauses_and_resume_accepts_it(backend: StoreBackend) {
    let mut ledger = LedgerFixture::start_with_defaults(backend, Dialect::Postgres).await;
    ledger.apply_state("w1-a", 1, 500).await;
    let other_server = Postgres::start_server();
    let first_url = ledger.wallet_database.database.get_url();
    let name = first_url.rsplit('/').next().unwrap().split('?').next().unwrap();
    other_server.execute_sql("postgres", &format!("CREATE DATABASE {name}"));
    other_server.execute_sql(
        name,
        "CREATE TABLE wallets (name text, minor bigint); INSERT INTO wallets VALUES ('w1', 500)",
    );
    let read_total = || other_server.execute_sql(name, "SELECT minor FROM wallets");

    ledger.replace_in_settings(&first_url, &other_server.get_url(name));
    ledger.gateway.restart().await;
    ledger.wait_until_paused().await;
    ledger.replace_in_settings(&other_server.get_url(name), &first_url);
    ledger.run_command_line("reload").await.expect_success();
    ledger.assert_healthy_total(500).await;

    ledger.replace_in_settings(&first_url, &other_server.get_url(name));
    ledger.run_command_line("reload").await.expect_success();
    ledger.send_state("w1-a", 2, 0).await;
    ledger.wait_until_paused().await;
    assert_eq!(read_total(), "500");
    assert!(
        ledger
            .run_command_line("resume --all")
            .await
            .expect_failure()
            .contains("books stays paused")
    );
    assert!(
        ledger
            .run_command_line("resume books")
            .await
            .expect_success()
            .contains("now count as present")
    );
    ledger.gateway.wait_until_drained().await;
    assert_eq!(read_total(), "0");
    ledger.gateway.restart().await;
    ledger.run_command_line("status --check").await.expect_success();
    assert!(
        ledger
            .run_command_line("repair books --preview")
            .await
            .expect_success()
            .starts_with("0 effects")
    );
    let replay = ledger.run_command_line("replay --destination books --old-versions --yes").await;
    assert!(replay.expect_failure().contains("could count twice"));

    // The acceptance does not extend to a database from before it.
    other_server.execute_sql(name, "DELETE FROM hookonce_receipts");
    ledger.gateway.restart().await;
    assert!(
        ledger
            .run_command_line("repair books --yes")
            .await
            .expect_success()
            .contains("1 more are lacking")
    );
    ledger.assert_needs_attention().await;
}

async fn repair_lists_unrecoverable_effects_and_skips_manually_applied_amounts(
    backend: StoreBackend,
) {
    let mut ledger = LedgerFixture::start_with_defaults(backend, Dialect::Sqlite).await;
    ledger.gateway.stop_process().await;
    std::fs::write(
        ledger.gateway.resolve_path("old.csv"),
        "key,balance,version\nw5-imported,900,1\n",
    )
    .unwrap();
    ledger.run_command_line("import --route wallet old.csv").await.expect_success();
    ledger.gateway.restart().await;
    ledger.save_database();
    ledger.apply_state("w4-early", 1, 3).await;
    let since = format!("{:.3}", jiff::Timestamp::now() + from_millis(1));
    ledger.run_command_line("pause books").await.expect_success();
    ledger.send_state("w1-manual", 1, 40).await;
    ledger
        .run_command_line(&format!("discard {} --applied", ledger.list_seqs("pending").await[0]))
        .await
        .expect_success();
    ledger.run_command_line("resume books").await.expect_success();
    ledger.apply_state("w2-erased", 1, 500).await;
    ledger.run_command_line("erase --object w2-erased --yes").await.expect_success();
    ledger.apply_state("w2-erased", 2, 0).await;
    ledger.apply_state("w3-whole", 1, 7).await;
    ledger.roll_back_database();
    ledger.gateway.restart().await;
    ledger.wait_until_paused().await;

    let repair = ledger.run_command_line(&format!("repair books --since {since} --yes")).await;
    assert_eq!(repair.code, 1, "{repair:?}");
    for expected in [
        "1 effects",
        "2 cannot be rebuilt",
        "pruned or erased",
        "it follows delivery",
        "applied by hand and are left alone",
        "1 more are lacking",
    ] {
        assert!(repair.stdout.contains(expected), "{expected}: {}", repair.stdout);
    }
    assert_eq!(ledger.wallet_database.query_balances(), [("w3".into(), 7)].into());
    ledger.assert_needs_attention().await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn repair_fails_for_effects_whose_deliveries_were_deleted() {
    let mut ledger =
        LedgerFixture::start_with_defaults(StoreBackend::Embedded, Dialect::Sqlite).await;
    ledger.save_database();
    ledger.apply_state("w1-a", 1, 500).await;
    ledger.delete_store();
    ledger.gateway.restart().await;
    ledger.roll_back_database();
    ledger.gateway.restart().await;
    let repair = ledger.run_command_line("repair books --yes").await;
    assert!(repair.code == 1 && repair.stdout.contains("kept only their totals"), "{repair:?}");
    ledger.assert_needs_attention().await;

    let mut ledger =
        LedgerFixture::start_with_defaults(StoreBackend::Embedded, Dialect::Sqlite).await;
    ledger.add_top_level_line("keep = { bodies = '1s', keys = '1s' }");
    ledger.gateway.restart().await;
    ledger.save_database();
    ledger.apply_state("w1-a", 1, 500).await;
    wait_until("it is pruned", async || {
        ledger.gateway.list_items("/api/deliveries").await.is_empty()
    })
    .await;
    ledger.roll_back_database();
    ledger.gateway.restart().await;
    let repair = ledger.run_command_line("repair books --yes").await;
    assert!(
        repair.code == 1 && repair.stdout.contains("1 older deliveries have been pruned"),
        "{repair:?}"
    );
}

async fn manually_applied_delivery_is_not_reapplied_after_restore(backend: StoreBackend) {
    let bonus_route = build_route("bonus", "shop", "books")
        + "once = 'hook.object'\nbody = '{}'\nsql = \"UPDATE wallets SET minor = minor + 5 WHERE name = 'w9'\"";
    let mut ledger =
        LedgerFixture::start_with_route_keys(backend, Dialect::Sqlite, &bonus_route).await;
    ledger.run_command_line("pause books").await.expect_success();
    ledger.send_state("w1-before", 1, 500).await;
    ledger.run_command_line("backup night.db").await.expect_success();
    ledger.send_state("w2-after", 1, 70).await;
    ledger.wallet_database.database.execute_sql("UPDATE wallets SET minor = CASE name WHEN 'w1' THEN 500 WHEN 'w2' THEN 70 WHEN 'w9' THEN 10 ELSE 0 END");
    ledger.run_command_line("discard --state pending --applied --yes").await.expect_success();

    let settings =
        build_source_settings() + &ledger.wallet_database.build_settings("") + &bonus_route;
    ledger.restore_backup(backend, &settings).await;
    ledger.run_command_line("resume --all").await.expect_success();
    ledger.send_state("w2-after", 1, 70).await;
    ledger.assert_healthy_total(580).await;
    ledger.send_state("w2-after", 2, 0).await;
    ledger.assert_healthy_total(510).await;
}

async fn restore_names_a_balance_route_without_receipts_and_holds_its_reversal(
    backend: StoreBackend,
) {
    let app = MockReceiver::start_server().await;
    let settings = build_source_settings()
        + &build_http_destination("app", &app.url)
        + &build_route("points", "shop", "app")
        + "balance = 'event.data.amount'\nbody = 'delta'";
    let mut ledger = LedgerFixture {
        gateway: backend.start_gateway(&settings).await,
        wallet_database: WalletDatabase::new(Dialect::Sqlite),
    };
    ledger.run_command_line("backup night.db").await.expect_success();
    ledger.apply_state("a", 1, 500).await;
    assert!(
        ledger.restore_backup(backend, &settings).await.contains("Route points has no receipts")
    );
    ledger.run_command_line("resume --all").await.expect_success();
    assert!(ledger.assert_needs_attention().await.contains("route points has no receipts"));
    ledger.send_state("a", 2, 0).await;
    let held = ledger.list_seqs("in_doubt").await;
    assert_eq!(held.len(), 1);

    ledger.gateway.stop_process().await;
    std::fs::write(ledger.gateway.resolve_path("totals.csv"), "key,balance,version\na,500,1\n")
        .unwrap();
    ledger.run_command_line("import --route points totals.csv").await.expect_success();
    ledger.gateway.restart().await;
    ledger.run_command_line(&format!("retry {}", held[0])).await.expect_success();
    let received = app.wait_for_requests(2).await;
    assert_eq!(received[1].parse_json(), -500);
    assert_ne!(received[0].get_header("webhook-id"), received[1].get_header("webhook-id"));
    ledger.run_command_line("resume --route points").await.expect_success();
    ledger.send_state("b", 1, 0).await;
    ledger.assert_healthy_total(0).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn store_that_lost_an_import_or_a_version_change_pauses_the_destination() {
    let mut ledger =
        LedgerFixture::start_with_defaults(StoreBackend::Embedded, Dialect::Sqlite).await;
    ledger.save_store().await;
    ledger.gateway.stop_process().await;
    std::fs::write(ledger.gateway.resolve_path("old.csv"), "key,balance,version\nw1-a,500,1\n")
        .unwrap();
    ledger.run_command_line("import --route wallet old.csv").await.expect_success();
    ledger.gateway.restart().await;
    ledger.run_command_line("status --check").await.expect_success();
    ledger.roll_back_store();
    ledger.gateway.restart().await;
    assert!(ledger.assert_needs_attention().await.contains("lost an import"));

    let mut ledger =
        LedgerFixture::start_with_defaults(StoreBackend::Embedded, Dialect::Sqlite).await;
    ledger.apply_state("w1-a", 1000, 500).await;
    ledger.replace_in_settings("'event.data.version'", "'event.data.version % 10'");
    let error = ledger.run_command_line("reload").await.expect_failure();
    ledger.add_top_level_line(extract_accepting_line(&error));
    ledger.run_command_line("reload").await.expect_success();
    ledger.delete_store();
    ledger.gateway.restart().await;
    ledger.send_state("w1-a", 1002, 0).await;
    ledger.assert_needs_attention().await;
    ledger.run_command_line("resume books").await.expect_success();
    ledger.assert_healthy_total(0).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn new_link_keeps_unordered_delta_when_later_delta_was_applied_first() {
    let mut ledger = LedgerFixture::start_with_route_keys(
        StoreBackend::Embedded,
        Dialect::Sqlite,
        "ordered = false",
    )
    .await;
    ledger.reject_delta(500);
    ledger.send_state("w1-a", 1, 500).await;
    ledger.send_state("w1-a", 2, 700).await;
    wait_until("the second delta overtakes", async || {
        ledger.list_seqs("delivered").await.len() == 1
    })
    .await;
    ledger.gateway.stop_process().await;
    // As in a store that has just been migrated.
    ledger
        .gateway
        .open_database()
        .execute("DELETE FROM facts WHERE name LIKE 'link:%'", [])
        .unwrap();
    ledger.wallet_database.database.execute_sql("DROP TRIGGER reject_delta");
    ledger.gateway.restart().await;
    ledger.assert_healthy_total(700).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn new_link_writes_missing_receipts_of_manually_applied_deliveries() {
    let mut ledger =
        LedgerFixture::start_with_defaults(StoreBackend::Embedded, Dialect::Sqlite).await;
    ledger.run_command_line("pause books").await.expect_success();
    ledger.send_state("w1-a", 1, 200).await;
    ledger.run_command_line("discard --state pending --applied --yes").await.expect_success();
    ledger.gateway.stop_process().await;
    // The state that format 1 left.
    ledger.wallet_database.database.execute_sql(
        "UPDATE wallets SET minor = 200 WHERE name = 'w1'; DELETE FROM hookonce_receipts",
    );
    ledger
        .gateway
        .open_database()
        .execute("DELETE FROM facts WHERE name LIKE 'link:%'", [])
        .unwrap();
    ledger.gateway.restart().await;
    ledger.delete_store();
    ledger.gateway.restart().await;
    ledger.send_state("w1-a", 2, 0).await;
    ledger.assert_healthy_total(0).await;
}
