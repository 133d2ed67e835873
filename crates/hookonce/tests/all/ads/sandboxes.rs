//! `sandbox line` and `sandbox meta`, as commands.

use hookonce_sandbox::line::events::{build_postback_event, format_user_id};
use hookonce_testkit::servers::Port;
use serde_json::{Value, json};

use super::*;

#[tokio::test]
async fn postback_from_line_sandbox_reaches_meta_sandbox() {
    let mut shop = AdsFixture::new_stopped(StoreBackend::Embedded, "contact_wait = '0s'").await;
    let ports = [Port::reserve_unused(), Port::reserve_unused()];
    let [line, meta] = ports.each_ref().map(Port::get_address);
    shop.gateway
        .edit_settings(|settings| settings.replace(shop.meta.url(), &format!("http://{meta}")));
    shop.gateway.restart().await;
    let gateway = &shop.gateway;
    let webhook_url = shop.gateway.build_public_url("/in/line");
    let build_sandbox_command = |name, address, extra_arguments: &[&str]| {
        gateway.build_command(&[&["sandbox", name, "--listen", address], extra_arguments].concat())
    };
    let webhook_arguments =
        ["--webhook-url", &webhook_url, "--secret", LINE_SECRET, "--timeout-ms", "60000"];
    let _line =
        spawn_server(build_sandbox_command("line", &line, &webhook_arguments), &ports[0]).await;
    let _meta =
        spawn_server(build_sandbox_command("meta", &meta, &["--token", META_TOKEN]), &ports[1])
            .await;

    let postbacks = json!({"events": vec![build_postback_event(&format_user_id(1), "action=order&order=1"); 2], "oddities": true});
    let sent =
        gateway.client.post(format!("http://{line}/sandbox/send")).json(&postbacks).send().await;
    assert_eq!(sent.unwrap().json::<Value>().await.unwrap()["given_up"], 0);
    gateway.wait_until_drained().await;
    let counters_response = gateway.client.get(format!("http://{meta}/sandbox/tally")).send().await;
    assert_eq!(
        counters_response.unwrap().json::<Value>().await.unwrap()["counted"],
        json!({"InitiateCheckout": 1})
    );
    assert_eq!(shop.list_deliveries().await.len(), 1);
}
