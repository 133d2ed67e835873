//! Tests of dialect-specific behaviour.

use hookonce_core::sql_template::{Dialect, ExpectedRows};
use hookonce_sql::SqlEffectOutcome::{Applied, Unreachable};
use hookonce_sql::build_receipts_ddl;
use hookonce_testkit::servers::{MariaDb, PASSWORD, ServerOptions};

use crate::{ApplyUnmarked, CREDIT_SQL, SqlFixture, assert_failed, open_database};

#[tokio::test]
async fn mysql_rejects_direct_and_indirect_writes_to_non_transactional_tables() {
    let fixture = SqlFixture::new(Dialect::MySql);
    fixture.shop.execute_sql(
        "CREATE TABLE Old (n int) ENGINE = MyISAM; INSERT INTO Old VALUES (0);
         CREATE VIEW seen AS SELECT n FROM Old;
         CREATE TABLE watched (n int);
         CREATE TRIGGER watch AFTER INSERT ON watched FOR EACH ROW UPDATE seen SET n = n + 1",
    );
    for sql in [
        "UPDATE `Old` SET n = n + 1",
        "UPDATE seen SET n = n + 1",
        "INSERT INTO watched VALUES (1)",
    ] {
        assert_failed(&fixture.apply_statement(sql, "{}").await, "Old uses MyISAM");
    }
    assert_eq!(fixture.shop.execute_sql("SELECT n FROM Old"), "0");
    assert_eq!(
        fixture
            .apply_statement(
                "UPDATE wallets SET minor = (SELECT n + 1 FROM Old) WHERE name = 'a'",
                "{}"
            )
            .await,
        Applied
    );

    fixture.shop.execute_sql("ALTER TABLE hookonce_receipts ENGINE = MyISAM");
    let outcome = fixture.apply_statement(CREDIT_SQL, r#"{"name": "a", "delta": 1}"#).await;
    assert!(
        matches!(&outcome, Unreachable { cause: reason, is_unknown: false } if reason.contains("hookonce_receipts uses MyISAM")),
        "{outcome:?}"
    );
}

#[tokio::test]
async fn mysql_verifies_tls_and_rejects_oversized_values() {
    let server = MariaDb::start_with_options(ServerOptions {
        tls: true,
        settings: &["max-allowed-packet=64K", "sql-mode="],
    });
    let name = server.create_database();
    let ca = server.get_ca_file();
    for (host, options, expected_error) in [
        ("127.0.0.1", String::new(), None),
        ("localhost", format!("ssl-mode=VERIFY_IDENTITY&ssl-ca={}", ca.display()), None),
        ("127.0.0.1", format!("sslrootcert={}", ca.display()), Some("not valid for name")),
        ("localhost", "sslmode=verify-full".to_owned(), Some("sslrootcert=FILE")),
        ("localhost", "sslmode=disable".to_owned(), Some("error")),
    ] {
        let url = format!("{}?{options}", server.get_url(&name).replace("127.0.0.1", host));
        match (open_database(&url, 120).check_setup(&[]).await, expected_error) {
            (Ok(_), None) => {}
            (Err(error), Some(cause)) => {
                assert!(error.contains(cause) && !error.contains(PASSWORD), "{error}")
            }
            (result, _) => panic!("{url}: {result:?}"),
        }
    }

    server.execute_sql(&name, "CREATE TABLE notes (note varchar(3))");
    let fixture = SqlFixture::new(Dialect::MySql);
    let note = |text: &str| {
        fixture.build_effect(
            &text.len().to_string(),
            "INSERT INTO notes VALUES (:n)",
            &format!(r#"{{"n": "{text}"}}"#),
        )
    };
    let outcomes = open_database(&server.get_url(&name), 120)
        .apply_unmarked(&[note(&"x".repeat(100_000)), note("four"), note("ok")])
        .await;
    assert_failed(&outcomes[0], "acket");
    assert_failed(&outcomes[1], "too long");
    assert_eq!(server.execute_sql(&name, "SELECT note FROM notes"), "ok");
}

#[tokio::test]
async fn postgres_infers_parameter_types_through_pooler() {
    let fixture = SqlFixture::with_pooler();
    fixture.shop.execute_sql(
        "CREATE TYPE mood AS ENUM ('glad'); CREATE TYPE size AS ENUM ('big'); CREATE DOMAIN doc AS jsonb;
         CREATE TABLE t (m mood, s size, d doc, id uuid, at timestamptz, n int)",
    );
    let mut database = fixture.open_database();
    for (column, value, stored) in [
        ("m", r#""glad""#, "glad"),
        ("s", r#""big""#, "big"),
        ("d", r#""5""#, r#""5""#),
        ("id", r#""A0EEBC999C0B4EF8BB6D6BB9BD380A11""#, "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"),
        ("n", "100.00", "100"),
    ] {
        let effect = fixture.build_effect(
            column,
            &format!("INSERT INTO t ({column}) VALUES (:v)"),
            &format!(r#"{{"v": {value}}}"#),
        );
        assert_eq!(database.apply_unmarked(&[effect]).await, [Applied], "{column}");
        assert_eq!(fixture.shop.execute_sql(&format!("DELETE FROM t RETURNING {column}")), stored);
    }
    assert_failed(
        &fixture.apply_statement("INSERT INTO t (n) VALUES (:v)", r#"{"v": 1.5}"#).await,
        "would round",
    );
    assert_failed(
        &fixture.apply_statement("INSERT INTO t (at) VALUES (:v)", r#"{"v": 20270102}"#).await,
        "to_timestamp",
    );
    assert_failed(
        &fixture.apply_statement("SELECT json_build_array(:v)", r#"{"v": 1}"#).await,
        ":name::text",
    );
}

#[tokio::test]
async fn deferred_constraint_fails_only_its_effect() {
    for dialect in [Dialect::Postgres, Dialect::Sqlite] {
        let fixture = SqlFixture::new(dialect);
        fixture.shop.execute_sql(
            "CREATE TABLE cards (name text REFERENCES wallets DEFERRABLE INITIALLY DEFERRED)",
        );
        let card = |name| {
            fixture.build_effect(
                name,
                "INSERT INTO cards VALUES (:name)",
                &format!(r#"{{"name": "{name}"}}"#),
            )
        };
        let outcomes =
            fixture.open_database().apply_unmarked(&["a", "b", "nobody", "c"].map(card)).await;
        assert!(
            matches!(
                outcomes[..],
                [Applied, Applied, hookonce_sql::SqlEffectOutcome::Failed(_), Applied]
            ),
            "{outcomes:?}"
        );
        assert_eq!(fixture.shop.execute_sql("SELECT count(*) FROM cards"), "3");
    }
}

#[tokio::test]
async fn postgres_commits_durably_when_synchronous_commit_defaults_to_off() {
    let fixture = SqlFixture::new(Dialect::Postgres);
    fixture.shop.execute_sql(&format!(
        "ALTER DATABASE {} SET synchronous_commit = off",
        fixture.url.rsplit('/').next().unwrap()
    ));
    assert_eq!(
        fixture
            .apply_statement("SELECT WHERE current_setting('synchronous_commit') = 'on'", "{}")
            .await,
        Applied
    );
}

#[tokio::test]
async fn missing_create_privilege_error_names_receipts_command() {
    for (dialect, administrator, create) in [
        (Dialect::Postgres, "postgres:", "CREATE USER narrow PASSWORD"),
        (Dialect::MySql, "admin:", "CREATE USER narrow IDENTIFIED BY"),
    ] {
        let fixture = SqlFixture::new(dialect);
        fixture.shop.execute_sql(&format!(
            "{create} '{PASSWORD}'; GRANT SELECT, UPDATE ON wallets TO narrow"
        ));
        let mut database =
            open_database(&fixture.url.replace(&format!("/{administrator}"), "/narrow:"), 120);
        let credit = [fixture.build_credit("x", "a", 1)];
        let outcomes = database.apply_unmarked(&credit).await;
        assert!(
            matches!(&outcomes[0], Unreachable { cause: reason, is_unknown: false } if reason.contains("`hookonce receipts`")),
            "{outcomes:?}"
        );

        fixture.shop.execute_sql(&format!(
            "{} GRANT SELECT, INSERT, UPDATE ON hookonce_receipts TO narrow",
            build_receipts_ddl(dialect)
        ));
        assert_eq!(database.apply_unmarked(&credit).await, [Applied]);
        let forbidden =
            fixture.compile_queries(&["DELETE FROM wallets WHERE name = :name"], ExpectedRows::One);
        let report = database.check_setup(&[&forbidden[0]]).await.unwrap();
        assert!(
            report.statements[0].as_ref().is_err_and(|cause| cause.contains("denied")),
            "{report:?}"
        );
    }
}

#[tokio::test]
async fn missing_sqlite_file_is_not_created() {
    let fixture = SqlFixture::new(Dialect::Sqlite);
    let url = fixture.url.replace("shop.db", "shpo.db");
    assert!(open_database(&url, 120).check_setup(&[]).await.unwrap_err().contains("must exist"));
    assert!(!std::fs::exists(&url["sqlite://".len()..]).unwrap());
}
