//! Runs the code blocks of the migration guide verbatim.

use std::fs;

use hookonce_core::sql_template::Dialect;
use hookonce_sandbox::paygate::PaygateOptions;
use hookonce_testkit::{get_repository_path, servers};
use serde_json::json;

use super::shop::ShopFixture;
use crate::support::*;

const OLD_TABLES: &str = "CREATE TABLE users (id INT PRIMARY KEY, balance_minor BIGINT NOT NULL);
    CREATE TABLE topups (id INT AUTO_INCREMENT PRIMARY KEY, user_id INT NOT NULL);
    INSERT INTO users VALUES (7, 100); INSERT INTO topups (user_id) VALUES (7), (7)";

const CALLER_PHP: &str = r#"
    require 'src/database.php';
    $sender = ['bank_code' => '004', 'account_number' => '5550001234', 'account_name_th' => 'ทดสอบ'];
    $client = ['device_fingerprint' => 'f', 'ip' => '192.0.2.1', 'user_agent' => 'a phone'];
    foreach ([['a', 50000], ['a', 50000], ['b', 50050]] as [$reference, $minor]) {
        echo createDeposit(database(), $reference, 7, $minor, $sender, $client)[0], ' ';
    }"#;

fn extract_code_blocks(page: &str) -> [String; 3] {
    let text = fs::read_to_string(get_repository_path(page)).unwrap();
    let blocks = text.split("```").skip(1).step_by(2);
    let blocks: Vec<_> = blocks.map(|block| block.split_once('\n').unwrap().1.to_owned()).collect();
    blocks.try_into().unwrap()
}

#[tokio::test]
async fn migration_guide_code_credits_a_deposit_once() {
    assert_eq!(
        extract_code_blocks("docs/migration.th.md"),
        extract_code_blocks("docs/migration.md")
    );
    let [sql, settings, php] = extract_code_blocks("docs/migration.md");
    let database = servers::TestDatabase::with_shared_server(Dialect::MySql);
    database.execute_sql(&format!("{OLD_TABLES}; {sql}"));
    let fixture =
        ShopFixture::start_with_settings(&settings, database, PaygateOptions::default()).await;
    let merchant = &fixture.merchant;
    merchant.gateway.run_command(&["doctor"]).await.expect_success();

    merchant.control_sandbox(json!({"do": "next", "script": "paid"}));
    fs::write(merchant.gateway.resolve_path("guide.php"), php + CALLER_PHP).unwrap();
    let output = fixture
        .build_php_command()
        .arg(merchant.gateway.resolve_path("guide.php"))
        .output()
        .await
        .unwrap();
    assert_eq!(
        String::from_utf8_lossy(&output.stdout),
        "done done refused ",
        "{}",
        fixture.read_php_log()
    );
    wait_until("it is credited", async || {
        fixture.database.execute_sql("SELECT balance_minor FROM users") == "50100"
    })
    .await;
    fixture.wait_for_effects().await;
    let select = "SELECT version, is_terminal, transferred_minor, received_minor, overpaid_minor, fee_minor,
        merchant_credit_minor, sender_bank_code, sender_account_masked FROM topups WHERE sender_id IS NOT NULL";
    let row = fixture.database.execute_sql(select).replace('\t', " ");
    assert_eq!(row, "3 1 50000 50000 0 750 49250 004 xxxxxx1234");
    let orders = merchant.control_sandbox(json!({"do": "orders"}));
    assert_eq!(
        (orders.as_array().unwrap().len(), &orders[0]["client"]["ip"]),
        (1, &json!("192.0.2.1"))
    );
}
