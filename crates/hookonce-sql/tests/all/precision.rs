//! A bound value is neither rounded nor compared as another value.

use hookonce_core::sql_template::{Dialect, ExpectedRows};
use hookonce_sql::SqlEffect;
use hookonce_sql::SqlEffectOutcome::Applied;

use crate::{ApplyUnmarked, CREDIT_SQL, SqlFixture, assert_failed};

suite!(
    number_equals_only_text_with_its_digits;
    on servers: column_never_rounds_bound_number, select_compares_time_with_its_offset
);

async fn column_never_rounds_bound_number(fixture: SqlFixture) {
    fixture.shop.execute_sql("CREATE TABLE sales (note varchar(9), amount decimal(10, 2), minor bigint); INSERT INTO sales VALUES ('', 0, 0)");
    // Without the cast PostgreSQL infers an integer, and rejects a fraction itself.
    let cast = if fixture.shop.dialect == Dialect::Postgres { "::numeric" } else { "" };
    let mut database = fixture.open_database();
    let mut apply_statement = async |sql: &str, value: &str| {
        let id = format!("{sql} {value}");
        let effect = fixture.build_effect(
            &id,
            &sql.replace(":v", &format!(":v{cast}")),
            &format!(r#"{{"v": {value}}}"#),
        );
        database.apply_unmarked(&[effect]).await.remove(0)
    };
    for (sql, value, column) in [
        ("UPDATE sales SET minor = :v", "1.5", "minor"),
        ("UPDATE sales SET minor = minor + :v", "0.4", "minor"),
        ("UPDATE sales SET minor = minor - :v", r#""1.5""#, "minor"),
        ("UPDATE sales SET minor = minor + :v * 100", "5.255", "minor"),
        ("UPDATE sales SET minor = :v / 100", "59050", "minor"),
        ("UPDATE sales s SET amount = COALESCE(amount, 0) + :v", "1.005", "amount"),
        ("INSERT INTO sales VALUES ('', :v, 0)", "1005e-3", "amount"),
        ("INSERT INTO sales (minor, amount) SELECT 1, :v", r#""0.001""#, "amount"),
    ] {
        assert_failed(
            &apply_statement(sql, value).await,
            &format!("column `{column}` would round `:v`"),
        );
    }
    assert_eq!(fixture.shop.execute_sql("SELECT amount, minor FROM sales"), "0.00\t0");
    for (sql, value) in [
        ("UPDATE sales SET minor = minor + :v", "2.00"),
        ("UPDATE sales SET minor = minor + :v * 100", "5.25"),
        ("UPDATE sales SET amount = amount + :v", "1.500"),
        ("UPDATE sales SET amount = amount + ROUND(:v, 2)", "0.014"),
        ("UPDATE sales SET note = :v WHERE minor > :v", "1.005"),
    ] {
        assert_eq!(apply_statement(sql, value).await, Applied, "{sql}");
    }
    assert_eq!(
        fixture.shop.execute_sql("SELECT note, amount, minor FROM sales"),
        "1.005\t1.51\t527"
    );

    let fraction = fixture.build_effect("y", CREDIT_SQL, r#"{"name": "b", "delta": 1.5}"#);
    let batch = [fixture.build_credit("x", "a", 1), fraction, fixture.build_credit("z", "c", 1)];
    assert_failed(&database.apply_unmarked(&batch).await[1], "would round `:delta`");
    assert_eq!(fixture.read_balances(), "1 0 1");
}

#[tokio::test]
async fn postgres_domain_and_money_never_round_bound_number() {
    let fixture = SqlFixture::new(Dialect::Postgres);
    fixture.shop.execute_sql(
        r#"CREATE DOMAIN price AS numeric(10, 2); CREATE DOMAIN net_price AS price;
           CREATE TABLE "Sales" (net net_price, cash money, exact numeric, ratio float8)"#,
    );
    for (column, is_rounded) in [("net", true), ("cash", true), ("exact", false), ("ratio", false)]
    {
        let outcome = fixture
            .apply_statement(
                &format!(r#"INSERT INTO public."Sales" ({column}) VALUES (:v)"#),
                r#"{"v": 1.005}"#,
            )
            .await;
        if is_rounded {
            assert_failed(&outcome, "keeps 2 decimal places");
        } else {
            assert_eq!(outcome, Applied);
        }
    }
}

#[tokio::test]
async fn sqlite_numeric_column_never_drops_digits() {
    let fixture = SqlFixture::new(Dialect::Sqlite);
    fixture.shop.execute_sql("CREATE TABLE sales (amount decimal(40, 2), reference bigint)");
    let insert = "INSERT INTO sales VALUES (:amount, :reference)";
    let outcome = fixture
        .apply_statement(insert, r#"{"amount": 12345678901234567890.10, "reference": 1}"#)
        .await;
    assert_failed(&outcome, "column `amount` would round");
    let outcome = fixture
        .apply_statement(insert, r#"{"amount": 1, "reference": "1234567890123456789012345"}"#)
        .await;
    assert_failed(&outcome, "column `reference` would round");
    assert_eq!(
        fixture
            .apply_statement(insert, r#"{"amount": 590.50, "reference": "9007199254740993"}"#)
            .await,
        Applied
    );
    assert_eq!(
        fixture.shop.execute_sql("SELECT amount || ' ' || reference FROM sales"),
        "590.5 9007199254740993"
    );
}

async fn number_equals_only_text_with_its_digits(fixture: SqlFixture) {
    fixture.shop.execute_sql("DELETE FROM wallets; INSERT INTO wallets VALUES ('01042', 0)");
    for condition in [
        "lower(name) = :n",
        "coalesce(name, '') = :n",
        "name IN ('x', :n)",
        "NOT (name <> :n)",
        "NOT (name NOT IN (:n))",
        "(name, minor) = (:n, 0)",
        "CASE name WHEN :n THEN 1 ELSE 0 END = 1",
        ":n IN (SELECT name FROM wallets)",
    ] {
        let outcome = fixture
            .apply_statement(&format!("SELECT 1 FROM wallets WHERE {condition}"), r#"{"n": 1042}"#)
            .await;
        assert_failed(&outcome, "matched 0 rows");
    }
    assert_eq!(
        fixture
            .apply_statement("SELECT 1 FROM wallets WHERE length(name) = :n", r#"{"n": 5}"#)
            .await,
        Applied
    );
}

async fn select_compares_time_with_its_offset(fixture: SqlFixture) {
    let time_type = if fixture.shop.dialect == Dialect::MySql { "datetime" } else { "timestamp" };
    fixture.shop.execute_sql(&format!("CREATE TABLE slots (at {time_type})"));
    assert_eq!(
        fixture
            .apply_statement("INSERT INTO slots VALUES (:at)", r#"{"at": "2027-01-02T03:04:05Z"}"#)
            .await,
        Applied
    );
    let select = "SELECT 1 FROM slots WHERE at = :at";
    assert_eq!(
        fixture.apply_statement(select, r#"{"at": "2027-01-02T10:04:05+07:00"}"#).await,
        Applied
    );
    assert_failed(
        &fixture.apply_statement(select, r#"{"at": "2027-01-02T03:04:05+07:00"}"#).await,
        "matched 0 rows",
    );
}

/// MariaDB runs this SELECT twice, first with the time as text.
#[tokio::test]
async fn mariadb_select_with_time_has_its_side_effect_once() {
    let fixture = SqlFixture::new(Dialect::MySql);
    fixture.shop.execute_sql(
        "CREATE TABLE slots (at datetime); INSERT INTO slots VALUES ('2020-01-01 00:00:00');
         DELIMITER //
         CREATE FUNCTION credit() RETURNS int BEGIN UPDATE wallets SET minor = minor + 1 WHERE name = 'b'; RETURN 1; END//",
    );
    let queries = fixture.compile_queries(
        &[CREDIT_SQL, "SELECT credit() FROM slots WHERE at < :at"],
        ExpectedRows::One,
    );
    let body = r#"{"name": "a", "delta": 1, "at": "2027-01-02T10:04:05+07:00"}"#;
    let effect = SqlEffect { queries, ..fixture.build_effect("x", CREDIT_SQL, body) };
    assert_eq!(fixture.open_database().apply_unmarked(&[effect]).await, [Applied]);
    assert_eq!(fixture.read_balances(), "1 1 0");
}
