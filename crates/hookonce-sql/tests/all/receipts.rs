//! Markers, direct access to receipts, and unknown outcomes, on every database.

use std::sync::Arc;

use hookonce_core::sql_template::{Dialect, ExpectedRows};
use hookonce_sql::SqlEffectOutcome::{AlreadyApplied, Applied, DatabaseBehind, Unreachable};
use hookonce_sql::{DatabaseMarker, SqlEffect, StoredReceipt, UserDatabase};
use hookonce_testkit::proxy::{LostMessage, start_proxy};
use hookonce_testkit::servers::TestDatabase;

use crate::{ApplyUnmarked, CREDIT_SQL, SqlFixture, assert_failed, open_database};

suite!(
    marker_counts_transactions_and_keeps_highest_stamp,
    missing_or_older_marker_blocks_all_effects,
    marker_regression_within_one_batch_is_detected,
    written_receipt_suppresses_effect_and_probe_does_not,
    receipts_are_read_by_id_and_listed_by_page;
    on servers: only_unresolved_commit_is_unknown
);

fn build_marker(stamp: i64, transaction_count_min: i64) -> DatabaseMarker {
    DatabaseMarker { id: "marker".to_owned(), stamp, transaction_count_min }
}

/// Returns the marker's stamp and transaction count.
async fn read_marker(database: &mut UserDatabase) -> Option<(i64, i64)> {
    let row = database.read_receipts(&["marker".to_owned()]).await.unwrap().pop()?;
    assert_eq!(row.total, None);
    Some((row.parse_stamp().unwrap(), row.repeats))
}

async fn marker_counts_transactions_and_keeps_highest_stamp(fixture: SqlFixture) {
    let mut database = fixture.open_database();
    database.create_marker("marker", 9).await.unwrap();
    database.create_marker("marker", 50).await.unwrap();
    assert_eq!(read_marker(&mut database).await, Some((9, 0)));

    // The duplicate id forces a second transaction, which must not change the receipt's version.
    let credit = |version: &str| SqlEffect {
        version: Some(version.into()),
        ..fixture.build_credit("x", "a", 1)
    };
    let result =
        database.apply_effects(&[credit("1"), credit("2")], Some(&build_marker(10, 0))).await;
    assert_eq!(result.outcomes, [Applied, AlreadyApplied]);
    assert_eq!(result.transaction_count, Some(2));
    assert_eq!(
        fixture.shop.execute_sql("SELECT version FROM hookonce_receipts WHERE id = 'x'"),
        "1"
    );

    let result = database
        .apply_effects(&[fixture.build_credit("y", "a", 1)], Some(&build_marker(3, 2)))
        .await;
    assert_eq!(result.transaction_count, Some(3));
    let result = database
        .apply_effects(&[fixture.build_credit("z", "nobody", 1)], Some(&build_marker(99, 3)))
        .await;
    assert_failed(&result.outcomes[0], "matched 0 rows");
    assert_eq!(result.transaction_count, None);
    assert_eq!(read_marker(&mut database).await, Some((10, 3)));
}

async fn missing_or_older_marker_blocks_all_effects(fixture: SqlFixture) {
    let mut database = fixture.open_database();
    let batch = [
        fixture.build_credit("x", "a", 1),
        fixture.build_credit("x", "a", 1),
        fixture.build_credit("y", "b", 1),
    ];
    let result = database.apply_effects(&batch, Some(&build_marker(5, 0))).await;
    assert_eq!(result.outcomes, vec![DatabaseBehind; 3]);
    assert_eq!(read_marker(&mut database).await, None);

    database.create_marker("marker", 1).await.unwrap();
    let result = database.apply_effects(&batch, Some(&build_marker(5, 1))).await;
    assert_eq!(result.outcomes, vec![DatabaseBehind; 3]);
    assert_eq!(result.transaction_count, None);
    assert_eq!(read_marker(&mut database).await, Some((1, 0)));
    assert_eq!(fixture.shop.execute_sql("SELECT count(*) FROM hookonce_receipts"), "1");
    assert_eq!(fixture.read_balances(), "0 0 0");
}

async fn marker_regression_within_one_batch_is_detected(fixture: SqlFixture) {
    let mut database = fixture.open_database();
    database.create_marker("marker", 1).await.unwrap();
    let reset = "UPDATE hookonce_receipts SET repeats = 0 WHERE id = 'marker'";
    let queries = fixture.compile_queries(&[CREDIT_SQL, reset], ExpectedRows::One);
    let first = SqlEffect { queries, ..fixture.build_credit("x", "a", 1) };
    let batch = [first.clone(), first, fixture.build_credit("y", "b", 1)];
    let result = database.apply_effects(&batch, Some(&build_marker(1, 0))).await;
    assert_eq!(result.outcomes, [Applied, DatabaseBehind, DatabaseBehind]);
    assert_eq!(result.transaction_count, Some(1));
    assert_eq!(fixture.read_balances(), "1 0 0");
}

async fn written_receipt_suppresses_effect_and_probe_does_not(fixture: SqlFixture) {
    let mut database = fixture.open_database();
    assert_eq!(database.write_receipt("x", Some(5), Some("7"), true).await, Ok(None));
    assert_eq!(database.write_receipt("y", None, None, false).await, Ok(None));
    let expected =
        StoredReceipt { id: "x".into(), total: Some(5), version: Some("7".into()), repeats: 0 };
    for commit in [true, false] {
        let existing = database.write_receipt("x", Some(9), Some("8"), commit).await;
        assert_eq!(existing, Ok(Some(expected.clone())));
    }
    assert_eq!(expected.parse_stamp(), None);
    let batch = [
        SqlEffect { total: Some(5), ..fixture.build_credit("x", "a", 5) },
        fixture.build_credit("y", "b", 1),
    ];
    assert_eq!(database.apply_unmarked(&batch).await, [AlreadyApplied, Applied]);
    assert_eq!(fixture.read_balances(), "0 1 0");
}

async fn receipts_are_read_by_id_and_listed_by_page(fixture: SqlFixture) {
    let mut database = fixture.open_database();
    assert_eq!(database.list_balance_receipts("").await, Ok(Vec::new()));
    database.create_marker("marker", 1).await.unwrap();
    let ids: Vec<_> = (0..5100).map(|index| format!("{index:04}")).collect();
    let rows: Vec<_> = ids.iter().map(|id| format!("('{id}', 5, '2001-01-01 00:00:00')")).collect();
    fixture.shop.execute_sql(&format!(
        "INSERT INTO hookonce_receipts (id, total, applied_at) VALUES {}",
        rows[..2500].join(",")
    ));
    fixture.shop.execute_sql(&format!(
        "INSERT INTO hookonce_receipts (id, total, applied_at) VALUES {}",
        rows[2500..].join(",")
    ));

    let first_page = database.list_balance_receipts("").await.unwrap();
    let second_page = database.list_balance_receipts(&first_page.last().unwrap().id).await.unwrap();
    assert!(!second_page.is_empty());
    assert!(first_page.iter().chain(&second_page).map(|receipt| &receipt.id).eq(&ids));
    assert_eq!(database.list_balance_receipts("5099").await, Ok(Vec::new()));

    let requested = [&ids[..1200], &["absent".to_owned()], &ids[..1]].concat();
    assert_eq!(database.read_receipts(&requested).await.unwrap().len(), 1200);
    assert_eq!(database.read_receipts(&[]).await, Ok(Vec::new()));
}

async fn only_unresolved_commit_is_unknown(fixture: SqlFixture) {
    let connect_through_relay = async |lose, count: usize| {
        open_database(
            &(start_proxy(&fixture.url, lose, Arc::new(count.into())).await + "?sslmode=disable"),
            120,
        )
    };
    // The duplicate id ends the first transaction, so `y` is never sent.
    let batch = [
        fixture.build_credit("x", "a", 1),
        fixture.build_credit("x", "a", 1),
        fixture.build_credit("y", "b", 1),
    ];
    let outcomes =
        connect_through_relay(LostMessage::Response, 2).await.apply_unmarked(&batch).await;
    assert!(
        matches!(
            outcomes[..],
            [Unreachable { is_unknown: true, .. }, _, Unreachable { is_unknown: false, .. }]
        ),
        "{outcomes:?}"
    );
    assert_eq!(fixture.read_balances(), "1 0 0");

    let mut database = connect_through_relay(LostMessage::Response, 1).await;
    let error = database.write_receipt("z", None, None, true).await.unwrap_err();
    assert!(error.contains("not confirmed"), "{error}");
    assert!(database.write_receipt("z", None, None, true).await.unwrap().is_some());
}

#[tokio::test]
async fn connection_failure_is_not_unknown() {
    let fixture = SqlFixture::new(Dialect::Postgres);
    let mut database = open_database(&format!("{}_absent", fixture.url), 120);
    let outcomes = database.apply_unmarked(&[fixture.build_credit("x", "a", 1)]).await;
    assert!(matches!(outcomes[..], [Unreachable { is_unknown: false, .. }]), "{outcomes:?}");
}

#[tokio::test]
async fn dead_idle_connection_is_replaced() {
    let mut shop = TestDatabase::with_dedicated_server(Dialect::Postgres);
    let mut reader = open_database(&shop.get_url(), 120);
    let mut writer = open_database(&shop.get_url(), 120);
    writer.create_marker("marker", 4).await.unwrap();
    assert_eq!(read_marker(&mut reader).await, Some((4, 0)));
    shop.crash_and_restart();
    assert_eq!(read_marker(&mut reader).await, Some((4, 0)));
    assert_eq!(writer.write_receipt("x", None, None, true).await, Ok(None));
}

#[tokio::test]
async fn probe_waits_for_transaction_in_flight() {
    let fixture = SqlFixture::new(Dialect::Postgres);
    let mut prober = fixture.open_database();
    prober.create_marker("marker", 1).await.unwrap();
    let application = hookonce_sql::postgres::open_connection(&fixture.url).await.unwrap();
    application
        .batch_execute("BEGIN; INSERT INTO hookonce_receipts (id, total) VALUES ('x', 5)")
        .await
        .unwrap();
    let commit_once_blocked = async {
        let blocked = "SELECT FROM pg_locks WHERE pg_backend_pid() = ANY (pg_blocking_pids(pid))";
        while application.query(blocked, &[]).await.unwrap().is_empty() {}
        application.batch_execute("COMMIT").await.unwrap();
        std::future::pending().await
    };
    let existing = tokio::select! {
        existing = prober.write_receipt("x", None, None, false) => existing,
        never = commit_once_blocked => never,
    };
    assert_eq!(existing.unwrap().unwrap().total, Some(5));
}
