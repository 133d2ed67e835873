//! The example shop in Chromium. If `SCREENSHOTS` names a directory, each screen is saved there.

use hookonce_core::sql_template::Dialect;
use hookonce_sandbox::paygate::PaygateOptions;
use hookonce_testkit::get_repository_path;

use super::payment_fixture::NEVER_STORED;
use super::shop::ShopFixture;
use crate::support::*;

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn example_shop_shows_every_screen_on_a_phone() {
    let fixture =
        ShopFixture::start_with_recipe("", Dialect::Sqlite, PaygateOptions::default()).await;
    let shop = fixture.serve_shop().await;
    let mut node = std::process::Command::new("node");
    node.arg(get_repository_path("examples/shop/test/browser.js"))
        .args([&shop.url, fixture.merchant.sandbox.url()]);
    let run = CommandOutput::from_command(node).await;
    assert_eq!(fixture.read_php_log(), "");
    run.expect_success();
    assert!(NEVER_STORED.iter().all(|text| !fixture.merchant.gateway.has_text_on_disk(text)));
    let rows = fixture.database.execute_sql("SELECT * FROM topups");
    assert!(rows.contains("dep_") && NEVER_STORED.iter().all(|text| !rows.contains(text)));
}
