//! `backup` and `restore`.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use hookonce_core::sql_template::Dialect;

use super::*;

on_both_stores!(
    backup_under_load_restores_paused_and_credits_nothing_twice,
    backup_and_restore_do_not_overwrite_existing_data,
    credit_applied_after_backup_is_reversed_after_restore,
);

async fn backup_under_load_restores_paused_and_credits_nothing_twice(backend: StoreBackend) {
    let wallet_database = WalletDatabase::new(Dialect::Sqlite);
    let settings = build_source_settings() + &wallet_database.build_settings("");
    let mut old = backend.start_gateway(&settings).await;
    let load = LoadGenerator::start(vec![old.create_sender("shop")], 0);
    load.wait_for_orders(30).await;
    run_command_line(&old, "pause books").await.expect_success();
    load.wait_for_more_orders(20).await;
    tokio::join!(
        async { run_command_line(&old, "backup night.db").await.expect_success() },
        load.wait_for_more_orders(50)
    );
    run_command_line(&old, "resume books").await.expect_success();
    load.wait_for_more_orders(20).await;
    let order_count = load.finish_orders().await;
    old.wait_until_drained().await;
    old.kill_process();
    let file = old.resolve_path("night.db");
    assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o600);

    for target in [StoreBackend::Embedded, StoreBackend::Postgres] {
        let mut new = Gateway::new_stopped(&(target.create_store_setting() + &settings));
        let output = new.run_command(&["restore", file.to_str().unwrap()]).await.expect_success();
        new.restart().await;
        let pending = get_delivery_count(&new, "pending").await;
        let row = output.lines().find(|line| line.starts_with("books")).unwrap();
        assert!(pending > 0 && row.contains(&format!(" {pending} ")), "{pending}: {output}");
        assert!(
            run_command_line(&new, "status")
                .await
                .expect_success()
                .contains("restored from a backup")
        );

        let resend_load = LoadGenerator::start(vec![new.create_sender("shop")], order_count);
        wait_until("all is sent again", async || {
            new.get_metric("events_total", "").await
                >= (0..order_count).flat_map(WalletDatabase::build_order_events).count() as i64
        })
        .await;
        resend_load.finish_orders().await;
        assert!(new.get_metric("events_total", "duplicate").await >= 50);
        assert_eq!(new.get_metric("attempts_total", "").await, 0);
        run_command_line(&new, "resume --all").await.expect_success();
        new.wait_until_drained().await;
        assert_eq!(
            (get_delivery_count(&new, "in_doubt").await, wallet_database.query_balances()),
            (0, WalletDatabase::calculate_expected_balances(0..order_count))
        );
    }
}

async fn backup_and_restore_do_not_overwrite_existing_data(backend: StoreBackend) {
    let gateway = backend.start_gateway(&build_source_settings()).await;
    send_texts(&gateway, 0..200).await;
    run_command_line(&gateway, "backup night.db").await.expect_success();
    assert!(
        run_command_line(&gateway, "backup night.db").await.expect_failure().contains("exists")
    );
    assert!(
        run_command_line(&gateway, "backup nowhere/night.db")
            .await
            .expect_failure()
            .contains("cannot write")
    );
    send_texts(&gateway, 200..201).await;
    let rejection = run_command_line(&gateway, "restore night.db").await.expect_failure();
    assert!(
        rejection.contains("move that folder away") || rejection.contains("not empty"),
        "{rejection}"
    );
    run_command_line(&gateway, "events e200").await.expect_success();

    let backup_bytes = fs::read(gateway.resolve_path("night.db")).unwrap();
    let mut new =
        Gateway::new_stopped(&(backend.create_store_setting() + &build_source_settings()));
    assert!(
        run_command_line(&new, "restore missing.db").await.expect_failure().contains("missing.db")
    );
    for invalid_backup in [&backup_bytes[..backup_bytes.len() / 2], b"", b"id,amount\n"] {
        fs::write(new.resolve_path("night.db"), invalid_backup).unwrap();
        assert!(
            run_command_line(&new, "restore night.db")
                .await
                .expect_failure()
                .contains("not a whole backup")
        );
    }
    fs::write(new.resolve_path("night.db"), backup_bytes).unwrap();
    run_command_line(&new, "restore night.db").await.expect_success();
    new.restart().await;
    run_command_line(&new, "events e199").await.expect_success();
}

async fn credit_applied_after_backup_is_reversed_after_restore(backend: StoreBackend) {
    for dialect in [Dialect::Postgres, Dialect::MySql, Dialect::Sqlite] {
        let wallet_database = WalletDatabase::new(dialect);
        let settings = build_source_settings() + &wallet_database.build_settings("");
        let mut old = Gateway::start(&settings).await;
        run_command_line(&old, "pause books").await.expect_success();
        for event in [build_order_event("w1-owed", 1, 100), build_order_event("w2-by-hand", 1, 40)]
        {
            old.create_sender("shop").send_expecting_ack(event).await;
        }
        run_command_line(&old, "backup night.db").await.expect_success();
        let manual_seq = old.list_items("/api/deliveries").await[1]["seq"].clone();
        wallet_database.database.execute_sql("UPDATE wallets SET minor = 40 WHERE name = 'w2'");
        run_command_line(&old, &format!("discard {manual_seq} --applied")).await.expect_success();
        run_command_line(&old, "resume books").await.expect_success();
        for (object, version, amount) in [
            ("w1-owed", 2, 300),
            ("w2-by-hand", 2, 60),
            ("w3-reversed", 2, 500),
            ("w4-late", 1, 9),
            ("w4-late", 3, 70),
        ] {
            old.create_sender("shop")
                .send_expecting_ack(build_order_event(object, version, amount))
                .await;
        }
        old.wait_until_drained().await;
        old.kill_process();

        let restore = format!("restore {}", old.resolve_path("night.db").display());
        let store = backend.create_store_setting();
        let mut new = Gateway::new_stopped(
            &(store.clone()
                + &settings.replace(&wallet_database.database.get_url(), "sqlite://missing.db")),
        );
        assert!(
            run_command_line(&new, &restore)
                .await
                .expect_failure()
                .contains("receipts of destination `books`")
        );
        new.write_settings(&(store + &settings));
        let output = run_command_line(&new, &restore).await.expect_success();
        assert!(
            output.contains("from receipts: 4") && !output.contains("fit no route"),
            "{output}"
        );
        new.restart().await;
        run_command_line(&new, "resume --all").await.expect_success();
        for (object, version, amount) in
            [("w1-owed", 3, 250), ("w3-reversed", 3, 0), ("w4-late", 2, 0), ("w4-late", 3, 70)]
        {
            new.create_sender("shop")
                .send_expecting_ack(build_order_event(object, version, amount))
                .await;
        }
        new.wait_until_drained().await;
        let expected = [("w1".into(), 250), ("w2".into(), 60), ("w4".into(), 70)];
        assert_eq!(wallet_database.query_balances(), expected.into(), "{dialect:?}");
        assert_eq!(
            (
                get_delivery_count(&new, "in_doubt").await,
                new.get_metric("events_total", "stale").await
            ),
            (0, 1)
        );
    }
}
