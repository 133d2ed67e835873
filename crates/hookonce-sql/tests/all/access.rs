//! Grants and row-level security on the receipts table.

use hookonce_core::sql_template::Dialect;
use hookonce_sql::SqlEffectOutcome::{AlreadyApplied, Applied, Unreachable};
use hookonce_sql::postgres::{describe_error, open_connection};
use hookonce_sql::{ReceiptsTable, UserDatabase, build_postgres_receipts_ddl, build_receipts_ddl};
use hookonce_testkit::servers::PASSWORD;

use crate::{ApplyUnmarked, SqlFixture, open_database};

/// Creates a login role that may credit wallets. Returns its name and a connection as that role.
fn create_gateway_role(fixture: &SqlFixture) -> (String, UserDatabase) {
    let role = format!("gateway_{}", fastrand::u32(..));
    let (administrator, password_clause) = match fixture.shop.dialect {
        Dialect::MySql => ("/admin:", "IDENTIFIED BY"),
        _ => ("/postgres:", "PASSWORD"),
    };
    fixture.shop.execute_sql(&format!(
        "CREATE USER {role} {password_clause} '{PASSWORD}'; GRANT SELECT, UPDATE ON wallets TO {role}"
    ));
    let url = fixture.url.replace(administrator, &format!("/{role}:"));
    (role, open_database(&url, 120))
}

/// Creates a role that gets every privilege on new tables, as Supabase's public roles do.
fn create_public_role(fixture: &SqlFixture) -> String {
    let role = format!("public_{}", fastrand::u32(..));
    fixture.shop.execute_sql(&format!(
        "CREATE ROLE {role}; ALTER DEFAULT PRIVILEGES IN SCHEMA public GRANT ALL ON TABLES TO {role}"
    ));
    role
}

async fn assert_access_denied(fixture: &SqlFixture, role: &str) {
    let client = open_connection(&fixture.url).await.unwrap();
    client.batch_execute(&format!("SET ROLE {role}")).await.unwrap();
    for statement in ["TRUNCATE", "DELETE FROM", "SELECT FROM"] {
        let result = client.batch_execute(&format!("{statement} hookonce_receipts")).await;
        assert!(describe_error(&result.unwrap_err()).contains("permission denied"), "{statement}");
    }
}

#[tokio::test]
async fn created_table_is_protected_from_default_grants() {
    let fixture = SqlFixture::new(Dialect::Postgres);
    let public_role = create_public_role(&fixture);
    let credit = [fixture.build_credit("x", "a", 1)];
    assert_eq!(fixture.open_database().apply_unmarked(&credit).await, [Applied]);
    assert_access_denied(&fixture, &public_role).await;

    // Row-level security blocks a later grant to the public role, but not one to a second gateway.
    let (gateway_role, mut gateway) = create_gateway_role(&fixture);
    fixture.shop.execute_sql(&format!(
        "GRANT SELECT, DELETE ON hookonce_receipts TO {public_role};
         GRANT SELECT, INSERT, UPDATE ON hookonce_receipts TO {gateway_role};
         SET ROLE {public_role}; DELETE FROM hookonce_receipts"
    ));
    assert_eq!(gateway.apply_unmarked(&credit).await, [AlreadyApplied]);
    assert_eq!(gateway.read_receipts(&["x".to_owned()]).await.unwrap().len(), 1);
    assert_eq!(gateway.check_setup(&[]).await.unwrap().exposure, None);
}

#[tokio::test]
async fn exposed_table_is_reported_until_printed_statements_run() {
    let fixture = SqlFixture::new(Dialect::Postgres);
    let public_role = create_public_role(&fixture);
    let (gateway_role, mut gateway) = create_gateway_role(&fixture);
    let ddl = build_receipts_ddl(Dialect::Postgres);
    let (create_table, _) = ddl.split_once(';').unwrap();
    fixture.shop.execute_sql(&format!(
        "{create_table}; GRANT SELECT, INSERT, UPDATE ON hookonce_receipts TO {gateway_role}"
    ));
    let credit = [fixture.build_credit("x", "a", 1)];
    assert_eq!(gateway.apply_unmarked(&credit).await, [Applied]);
    // Row-level security does not restrict TRUNCATE.
    for change in ["DISABLE", "ENABLE"] {
        fixture
            .shop
            .execute_sql(&format!("ALTER TABLE hookonce_receipts {change} ROW LEVEL SECURITY"));
        let exposure = gateway.check_setup(&[]).await.unwrap().exposure.unwrap();
        assert!(exposure.contains(&format!("exposed: {public_role} can")), "{exposure}");
        assert!(exposure.contains(&format!("--role {gateway_role}")), "{exposure}");
    }
    fixture.shop.execute_sql("GRANT UPDATE ON hookonce_receipts TO PUBLIC; ALTER TABLE hookonce_receipts DISABLE ROW LEVEL SECURITY");
    assert!(gateway.check_setup(&[]).await.unwrap().exposure.unwrap().contains("PUBLIC"));

    for statements in [ddl, build_postgres_receipts_ddl(&[gateway_role])] {
        fixture.shop.execute_sql(&statements);
        let report = gateway.check_setup(&[]).await.unwrap();
        assert_eq!(report.exposure, None);
        assert_eq!(report.receipts_table, Ok(ReceiptsTable::Present));
        assert_eq!(gateway.apply_unmarked(&credit).await, [AlreadyApplied]);
        assert_access_denied(&fixture, &public_role).await;
    }
}

#[tokio::test]
async fn hidden_receipt_is_an_error_and_never_a_second_effect() {
    for change in [
        "DROP POLICY hookonce_gateway ON hookonce_receipts",
        "ALTER POLICY hookonce_gateway ON hookonce_receipts USING (id <> 'x') WITH CHECK (true)",
        "ALTER POLICY hookonce_gateway ON hookonce_receipts USING (current_user = 'other') WITH CHECK (true)",
        "CREATE POLICY recent ON hookonce_receipts AS RESTRICTIVE FOR SELECT USING (applied_at >= now())",
    ] {
        let fixture = SqlFixture::new(Dialect::Postgres);
        let (role, mut gateway) = create_gateway_role(&fixture);
        fixture.shop.execute_sql(&build_postgres_receipts_ddl(&[role]));
        let credit = [fixture.build_credit("x", "a", 1)];
        assert_eq!(gateway.apply_unmarked(&credit).await, [Applied]);
        let ids = ["x".to_owned()];

        // `gateway` still has the connection that it opened before the change.
        fixture.shop.execute_sql(change);
        let error = gateway.read_receipts(&ids).await.unwrap_err();
        assert!(error.contains("row-level security can hide"), "{change}: {error}");
        assert!(gateway.list_balance_receipts("").await.is_err());
        assert!(gateway.write_receipt("x", None, None, false).await.is_err());
        assert!(gateway.check_setup(&[]).await.unwrap().receipts_table.is_err());
        let outcomes = gateway.apply_unmarked(&credit).await;
        assert!(matches!(outcomes[..], [Unreachable { is_unknown: false, .. }]), "{outcomes:?}");
        assert_eq!(fixture.read_balances(), "1 0 0");
    }
}

#[tokio::test]
async fn receipt_hidden_after_connecting_blocks_its_effect() {
    let fixture = SqlFixture::new(Dialect::Postgres);
    let (role, mut gateway) = create_gateway_role(&fixture);
    fixture.shop.execute_sql(&build_postgres_receipts_ddl(&[role]));
    let credit = [fixture.build_credit("x", "a", 1)];
    assert_eq!(gateway.apply_unmarked(&credit).await, [Applied]);
    fixture.shop.execute_sql(
        "ALTER POLICY hookonce_gateway ON hookonce_receipts USING (false) WITH CHECK (true)",
    );
    let outcomes = gateway.apply_unmarked(&credit).await;
    assert!(matches!(outcomes[..], [Unreachable { .. }]), "{outcomes:?}");
    assert_eq!(fixture.read_balances(), "1 0 0");
}

#[tokio::test]
async fn check_reports_missing_privileges() {
    for dialect in [Dialect::Postgres, Dialect::MySql] {
        let fixture = SqlFixture::new(dialect);
        let (role, mut gateway) = create_gateway_role(&fixture);
        if dialect == Dialect::MySql {
            // Without any privilege on it, MySQL does not reveal that the table is missing.
            fixture.shop.execute_sql(&format!("GRANT SELECT ON * TO {role}"));
        }
        let error = gateway.check_setup(&[]).await.unwrap().receipts_table.unwrap_err();
        assert!(error.contains("missing and cannot be created"), "{error}");

        fixture.shop.execute_sql(&build_receipts_ddl(dialect));
        fixture.shop.execute_sql(&format!("GRANT SELECT, INSERT ON hookonce_receipts TO {role}"));
        assert!(gateway.check_setup(&[]).await.unwrap().receipts_table.is_err(), "{dialect:?}");
        fixture.shop.execute_sql(&format!("GRANT UPDATE ON hookonce_receipts TO {role}"));
        assert_eq!(
            gateway.check_setup(&[]).await.unwrap().receipts_table,
            Ok(ReceiptsTable::Present)
        );
    }
}
