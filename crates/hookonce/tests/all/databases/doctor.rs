//! `doctor` inspects destinations and changes nothing in them.

use hookonce_core::sql_template::Dialect;
use hookonce_sandbox::meta::{self, MetaMock};

use crate::support::*;

#[tokio::test]
async fn doctor_reports_missing_receipts_table_without_creating_it() {
    for (dialect, name) in
        [(Dialect::Postgres, "postgres"), (Dialect::MySql, "mysql"), (Dialect::Sqlite, "sqlite")]
    {
        let wallet_database = WalletDatabase::new(dialect);
        let gateway =
            Gateway::new_stopped(&(build_source_settings() + &wallet_database.build_settings("")));
        // The second run would find a table that the first had created.
        for _ in 0..2 {
            let output = gateway.run_command(&["doctor"]).await.expect_success();
            assert!(
                output.contains("receipts table is missing, and the gateway can create it"),
                "{output}"
            );
        }
        wallet_database
            .database
            .execute_sql(&gateway.run_command(&["receipts", name]).await.expect_success());
        assert!(
            gateway
                .run_command(&["doctor"])
                .await
                .expect_success()
                .contains("has the receipts table")
        );
    }
}

#[tokio::test]
async fn doctor_reports_exposed_receipts_table_with_working_remedy() {
    let wallet_database = WalletDatabase::new(Dialect::Postgres);
    let gateway =
        Gateway::new_stopped(&(build_source_settings() + &wallet_database.build_settings("")));
    wallet_database
        .database
        .execute_sql(&gateway.run_command(&["receipts", "postgres"]).await.expect_success());
    wallet_database.database.execute_sql("GRANT ALL ON hookonce_receipts TO PUBLIC");
    let run = gateway.run_command(&["doctor"]).await;
    assert!(
        run.code == 1 && run.stdout.contains("hookonce_receipts is exposed: PUBLIC"),
        "{run:?}"
    );

    let remedy = run.stdout.split('`').find_map(|part| part.strip_prefix("hookonce ")).unwrap();
    wallet_database.database.execute_sql(
        &gateway.run_command(&remedy.split(' ').collect::<Vec<_>>()).await.expect_success(),
    );
    gateway.run_command(&["doctor"]).await.expect_success();
    assert!(
        gateway
            .run_command(&["receipts", "mysql", "--role", "gateway"])
            .await
            .expect_failure()
            .contains("only to `postgres`")
    );
}

#[tokio::test]
async fn doctor_checks_meta_token_and_dataset_without_sending_events() {
    let token = "access-token-for-meta";
    let options = meta::MetaOptions {
        token: Some(token.into()),
        dataset_id: Some("42".into()),
        ..Default::default()
    };
    let meta = MetaMock::start_server(([127, 0, 0, 1], 0).into(), options).await.unwrap();
    for (access_token, dataset_id, expected_code, expected_text) in [
        (token, "42", 0, "Meta accepts the access token"),
        ("another-token-for-meta", "42", 1, "set `access_token`"),
        (token, "43", 1, "check `dataset_id`"),
    ] {
        let destination = format!(
            "\n[destinations.ads]\ntype = 'meta'\napi_url = '{}'\ndataset_id = '{dataset_id}'\naccess_token = '{access_token}'\n",
            meta.url()
        );
        let run = Gateway::new_stopped(&(build_source_settings() + &destination))
            .run_command(&["doctor"])
            .await;
        assert!(run.code == expected_code && run.stdout.contains(expected_text), "{run:?}");
    }
    assert_eq!(meta.get_counters().requests, 0);
}
