//! Tests that run on every database.

use std::sync::Arc;

use hookonce_core::sql_template::{Dialect, ExpectedRows};
use hookonce_sql::SqlEffect;
use hookonce_sql::SqlEffectOutcome::{
    self, AlreadyApplied, Applied, Deferred, InDoubt, Unreachable,
};
use hookonce_testkit::proxy::{LostMessage, start_proxy};

use crate::{ApplyUnmarked, CREDIT_SQL, SqlFixture, assert_failed, open_database};

suite!(
    duplicate_effect_is_not_reapplied,
    receipt_with_different_total_is_in_doubt,
    failed_effect_does_not_fail_its_batch,
    row_count_check_uses_matched_rows,
    values_are_bound_exactly_and_never_parsed_as_sql,
    number_matches_only_row_with_identical_digits,
    concurrent_nodes_apply_each_effect_once,
    locked_row_defers_effect,
    slow_statement_times_out_and_rolls_back,
    check_prepares_without_running;
    on servers: timestamp_matches_row_in_any_time_zone, effect_is_applied_once_after_lost_commit
);

async fn duplicate_effect_is_not_reapplied(fixture: SqlFixture) {
    let batch = [
        fixture.build_credit("x", "a", 5),
        fixture.build_credit("x", "a", 5),
        fixture.build_credit("X", "a", 1),
    ];
    assert_eq!(
        fixture.open_database().apply_unmarked(&batch).await,
        [Applied, AlreadyApplied, Applied]
    );
    // This also holds if the route's statement has since become invalid.
    let changed = fixture.build_effect("x", "UPDATE gone SET n = :absent", "{}");
    assert_eq!(fixture.open_database().apply_unmarked(&[changed]).await, [AlreadyApplied]);
    assert_eq!(fixture.read_balances(), "6 0 0");
}

async fn receipt_with_different_total_is_in_doubt(fixture: SqlFixture) {
    let with_total =
        |total| SqlEffect { total: Some(total), ..fixture.build_credit("x", "a", total) };
    let outcomes = fixture
        .open_database()
        .apply_unmarked(&[with_total(5), with_total(7), with_total(5)])
        .await;
    assert_eq!(outcomes, [Applied, InDoubt { receipt_total: Some(5) }, AlreadyApplied]);
    assert_eq!(fixture.read_balances(), "5 0 0");
}

async fn failed_effect_does_not_fail_its_batch(fixture: SqlFixture) {
    let mut batch: Vec<_> =
        (0..100).map(|n| fixture.build_credit(&n.to_string(), "a", 1)).collect();
    batch[0] = fixture.build_credit("0", "nobody", 1);
    batch[30] = fixture.build_credit("30", "b", -1);
    batch[31] = fixture.build_effect("31", CREDIT_SQL, r#"{"name": "a"}"#);
    batch[60] = fixture.build_effect("60", "UPDATE wallets SET minor = minor + 1000", "{}");
    batch[99].queries =
        fixture.compile_queries(&[CREDIT_SQL, "DELETE FROM absent"], ExpectedRows::One);
    let mut database = fixture.open_database();
    let outcomes = database.apply_unmarked(&batch).await;
    assert_failed(&outcomes[0], "matched 0 rows");
    assert_failed(&outcomes[30], "statement 1 failed");
    assert_failed(&outcomes[31], "no field `delta`");
    assert_failed(&outcomes[60], "matched 3 rows");
    assert_failed(&outcomes[99], "statement 2 failed");
    assert_eq!(outcomes.iter().filter(|outcome| **outcome == Applied).count(), 95);
    assert_eq!(fixture.read_balances(), "95 0 0");

    fixture.shop.execute_sql("INSERT INTO wallets VALUES ('nobody', 0)");
    assert_eq!(database.apply_unmarked(&batch[..2]).await, [Applied, AlreadyApplied]);
    assert_eq!(fixture.read_balances(), "95 0 0 1");
}

async fn row_count_check_uses_matched_rows(fixture: SqlFixture) {
    let upsert = match fixture.shop.dialect {
        Dialect::MySql => {
            "INSERT INTO wallets VALUES (:name, 1) ON DUPLICATE KEY UPDATE minor = minor + 1"
        }
        _ => {
            "INSERT INTO wallets VALUES (:name, 1) ON CONFLICT (name) DO UPDATE SET minor = wallets.minor + 1"
        }
    };
    let select = "SELECT 1 FROM wallets WHERE name >= :name";
    assert_eq!(fixture.apply_statement(CREDIT_SQL, r#"{"name": "a", "delta": 0}"#).await, Applied);
    assert_eq!(fixture.apply_statement(upsert, r#"{"name": "a"}"#).await, Applied);
    assert_eq!(fixture.apply_statement(upsert, r#"{"name": "d"}"#).await, Applied);
    assert_failed(
        &fixture
            .apply_statement(&upsert.replace("1) ON", "1), ('e', 1) ON"), r#"{"name": "a"}"#)
            .await,
        "matched 2 rows",
    );
    assert_eq!(fixture.apply_statement(select, r#"{"name": "d"}"#).await, Applied);
    assert_failed(&fixture.apply_statement(select, r#"{"name": "c"}"#).await, "matched 2 rows");
    let queries = fixture.compile_queries(
        &["UPDATE wallets SET minor = minor + 1", "DELETE FROM wallets WHERE 1 = 0"],
        ExpectedRows::Any,
    );
    assert_eq!(
        fixture
            .open_database()
            .apply_unmarked(&[SqlEffect { queries, ..fixture.build_credit("x", "", 0) }])
            .await,
        [Applied]
    );
    assert_eq!(fixture.read_balances(), "2 1 1 2");
}

async fn values_are_bound_exactly_and_never_parsed_as_sql(fixture: SqlFixture) {
    let (decimal, time, json, stored_time) = match fixture.shop.dialect {
        Dialect::Postgres => ("numeric(40, 2)", "timestamp", "json", "2027-01-02 03:04:05.5"),
        // MariaDB's `json` is this type. MySQL's own turns each fraction into a float.
        Dialect::MySql => ("decimal(40, 2)", "datetime(1)", "longtext", "2027-01-02 03:04:05.5"),
        Dialect::Sqlite => ("text", "text", "text", "2027-01-02T10:04:05.5+07:00"),
    };
    fixture.shop.execute_sql(&format!(
        "CREATE TABLE things (big bigint, long_id varchar(40), amount {decimal}, note text, at {time},
                              extra {json}, paid boolean, absent bigint)"
    ));
    let body = r#"{"big": 9007199254740993, "longId": 1234567890123456789012345, "amount": 12345678901234567890.10,
        "note": "ขอบคุณ \uD83D\uDE4F '); DROP TABLE things; -- :big \\ \ud83d", "at": "2027-01-02T10:04:05.5+07:00",
        "extra": {"n": 2.50}, "paid": true, "absent": null, "ignored": 1e999}"#;
    let insert =
        "INSERT INTO things VALUES (:big, :longId, :amount, :note, :at, :extra, :paid, :absent)";
    assert_eq!(fixture.apply_statement(insert, body).await, Applied);
    let time_expression = match fixture.shop.dialect {
        Dialect::MySql => "CONVERT_TZ(at, @@time_zone, '+00:00')",
        _ => "at",
    };
    let select = format!(
        "SELECT big, long_id, amount, note, {time_expression}, extra FROM things WHERE paid AND absent IS NULL"
    );
    let note = "ขอบคุณ 🙏 '); DROP TABLE things; -- :big \\ \u{fffd}\u{fffd}\u{fffd}";
    let expected = [
        "9007199254740993",
        "1234567890123456789012345",
        "12345678901234567890.10",
        note,
        stored_time,
        r#"{"n": 2.50}"#,
    ];
    assert_eq!(fixture.shop.execute_sql(&select), expected.join("\t"));

    assert_eq!(
        fixture
            .apply_statement(
                "UPDATE things SET big = big + :n WHERE long_id = :id",
                r#"{"n": 2e0, "id": 1234567890123456789012345}"#
            )
            .await,
        Applied
    );
    assert_eq!(fixture.shop.execute_sql("SELECT big FROM things"), "9007199254740995");
    if fixture.shop.dialect != Dialect::Sqlite {
        assert_eq!(
            fixture
                .apply_statement("UPDATE things SET amount = amount + :n", r#"{"n": 0.01}"#)
                .await,
            Applied
        );
        assert_eq!(
            fixture.shop.execute_sql("SELECT amount FROM things"),
            "12345678901234567890.11"
        );
    }
}

async fn number_matches_only_row_with_identical_digits(fixture: SqlFixture) {
    fixture.shop.execute_sql(
        "INSERT INTO wallets VALUES ('01042', 0), ('9007199254740992', 9007199254740992)",
    );
    for name in ["1042", "9007199254740993"] {
        let outcome = fixture
            .apply_statement(CREDIT_SQL, &format!(r#"{{"name": {name}, "delta": 1}}"#))
            .await;
        assert_failed(&outcome, "matched 0 rows");
    }
    let reversed = fixture
        .apply_statement("SELECT 1 FROM wallets WHERE :name = name", r#"{"name": 1042}"#)
        .await;
    assert_failed(&reversed, "matched 0 rows");
    let by_minor = "SELECT 1 FROM wallets WHERE minor = :n";
    assert_failed(
        &fixture.apply_statement(by_minor, r#"{"n": 9007199254740993}"#).await,
        "matched 0 rows",
    );
    assert_eq!(fixture.apply_statement(by_minor, r#"{"n": 9007199254740992}"#).await, Applied);
    assert_eq!(
        fixture.apply_statement(CREDIT_SQL, r#"{"name": 9007199254740992, "delta": 1}"#).await,
        Applied
    );
    assert_eq!(fixture.read_balances(), "0 9007199254740993 0 0 0");
}

async fn timestamp_matches_row_in_any_time_zone(fixture: SqlFixture) {
    let time = if fixture.shop.dialect == Dialect::MySql { "datetime" } else { "timestamp" };
    fixture.shop.execute_sql(&format!("CREATE TABLE slots (at {time}, n int)"));
    let insert = "INSERT INTO slots VALUES (:at, 0)";
    assert_eq!(
        fixture.apply_statement(insert, r#"{"at": "2027-01-02T10:04:05+07:00"}"#).await,
        Applied
    );
    for timestamp in ["2027-01-02T03:04:05Z", "2027-01-01T22:04:05-05:00"] {
        let update = "UPDATE slots SET n = n + 1 WHERE at = :at";
        assert_eq!(
            fixture.apply_statement(update, &format!(r#"{{"at": "{timestamp}"}}"#)).await,
            Applied,
            "{timestamp}"
        );
    }
}

/// Applying the same effects to the same wallets in opposite orders provokes deadlocks.
async fn concurrent_nodes_apply_each_effect_once(fixture: SqlFixture) {
    let effects: Vec<_> =
        (0..120).map(|n| fixture.build_credit(&n.to_string(), ["a", "b", "c"][n % 3], 1)).collect();
    let node = async |order: Vec<SqlEffect>| {
        let mut database = fixture.open_database();
        let mut applied = 0;
        for batch in order.chunks(20) {
            let mut outstanding = batch.to_vec();
            while !outstanding.is_empty() {
                let mut outcomes = database.apply_unmarked(&outstanding).await.into_iter();
                outstanding.retain(|_| match outcomes.next().unwrap() {
                    Deferred(_) => true,
                    outcome => {
                        assert!(matches!(outcome, Applied | AlreadyApplied), "{outcome:?}");
                        applied += usize::from(outcome == Applied);
                        false
                    }
                });
            }
        }
        applied
    };
    let applied = tokio::join!(
        node(effects.clone()),
        node(effects.iter().rev().cloned().collect()),
        node(effects.clone())
    );
    assert_eq!(applied.0 + applied.1 + applied.2, 120);
    assert_eq!(fixture.read_balances(), "40 40 40");
}

async fn locked_row_defers_effect(fixture: SqlFixture) {
    let mut database = fixture.open_database();
    assert_eq!(database.apply_unmarked(&[fixture.build_credit("first", "c", 1)]).await, [Applied]);
    let batch = [fixture.build_credit("x", "a", 1), fixture.build_credit("y", "b", 1)];
    let lock = "BEGIN; UPDATE wallets SET minor = 9 WHERE name = 'a'";
    let outcomes = match fixture.shop.dialect {
        Dialect::Postgres => {
            let application =
                hookonce_sql::postgres::open_connection(&fixture.shop.get_url()).await.unwrap();
            application.batch_execute(lock).await.unwrap();
            database.apply_unmarked(&batch).await
        }
        Dialect::MySql => {
            let mut application =
                mysql_async::Conn::from_url(fixture.url.clone() + "?prefer_socket=false")
                    .await
                    .unwrap();
            mysql_async::prelude::Queryable::query_drop(&mut application, lock).await.unwrap();
            database.apply_unmarked(&batch).await
        }
        Dialect::Sqlite => {
            let application =
                rusqlite::Connection::open(&fixture.url["sqlite://".len()..]).unwrap();
            application.execute_batch(lock).unwrap();
            database.apply_unmarked(&batch).await
        }
    };
    assert!(matches!(outcomes[0], Deferred(_)), "{outcomes:?}");
    // SQLite locks the whole file.
    assert_eq!(outcomes[1] == Applied, fixture.shop.dialect != Dialect::Sqlite, "{outcomes:?}");
    apply_until_settled(&mut database, &batch).await;
    assert_eq!(fixture.read_balances(), "1 1 1");
}

async fn slow_statement_times_out_and_rolls_back(fixture: SqlFixture) {
    let slow = match fixture.shop.dialect {
        Dialect::Postgres => "SELECT pg_sleep(600)",
        Dialect::MySql => "SELECT 1 FROM wallets WHERE SLEEP(600)",
        Dialect::Sqlite => {
            "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT count(*) FROM n"
        }
    };
    let effect = SqlEffect {
        queries: fixture.compile_queries(&[CREDIT_SQL, slow], ExpectedRows::One),
        ..fixture.build_credit("x", "a", 1)
    };
    let outcomes = apply_until_settled(&mut open_database(&fixture.url, 1), &[effect]).await;
    assert_failed(&outcomes[0], "time");
    assert_eq!(
        apply_until_settled(&mut fixture.open_database(), &[fixture.build_credit("x", "a", 2)])
            .await,
        [Applied]
    );
    assert_eq!(fixture.read_balances(), "2 0 0");
}

async fn check_prepares_without_running(fixture: SqlFixture) {
    let queries = fixture.compile_queries(
        &["UPDATE wallets SET minor = 1", "UPDATE wallets SET major = :n", CREDIT_SQL],
        ExpectedRows::One,
    );
    let report =
        fixture.open_database().check_setup(&queries.iter().collect::<Vec<_>>()).await.unwrap();
    assert!(
        matches!(&report.statements[..], [Ok(()), Err(cause), Ok(())] if cause.contains("major")),
        "{report:?}"
    );
    // The test servers run without fsync, which causes one warning.
    assert_eq!(
        report.warnings.len(),
        usize::from(fixture.shop.dialect != Dialect::Sqlite),
        "{report:?}"
    );
    assert_eq!(fixture.read_balances(), "0 0 0");
}

async fn effect_is_applied_once_after_lost_commit(fixture: SqlFixture) {
    let connect_through_relay = async |lose, loss_count: usize| {
        // The relay must be able to read the COMMIT.
        open_database(
            &(start_proxy(&fixture.url, lose, Arc::new(loss_count.into())).await
                + "?sslmode=disable"),
            120,
        )
    };
    let x = [fixture.build_credit("x", "a", 1)];
    let y = [fixture.build_credit("y", "b", 1)];
    let z = [fixture.build_credit("z", "c", 1)];
    assert_eq!(
        connect_through_relay(LostMessage::Request, 1).await.apply_unmarked(&x).await,
        [Applied]
    );
    assert_eq!(
        connect_through_relay(LostMessage::Response, 1).await.apply_unmarked(&y).await,
        [AlreadyApplied]
    );
    let mut database = connect_through_relay(LostMessage::Response, 2).await;
    assert!(matches!(
        database.apply_unmarked(&z).await[..],
        [Unreachable { is_unknown: true, .. }]
    ));
    assert_eq!(database.apply_unmarked(&z).await, [AlreadyApplied]);
    assert_eq!(fixture.read_balances(), "1 1 1");
}

/// Retries `batch`, as the engine does, until no outcome is `Deferred` or `Unreachable`.
async fn apply_until_settled(
    database: &mut hookonce_sql::UserDatabase,
    batch: &[SqlEffect],
) -> Vec<SqlEffectOutcome> {
    for _ in 0..60 {
        let outcomes = database.apply_unmarked(batch).await;
        if !outcomes.iter().any(|outcome| matches!(outcome, Deferred(_) | Unreachable { .. })) {
            return outcomes;
        }
    }
    panic!("never settled: {:?}", database.apply_unmarked(batch).await);
}
