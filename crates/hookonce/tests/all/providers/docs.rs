//! Checks that the documentation of presets matches the presets.

use std::fs;

use aws_lc_rs::hmac;
use hookonce_core::source::{Preset, ProviderInfo};
use hookonce_testkit::get_repository_path;

use crate::support::*;

const GENERATED_SECTION_MARKER: &str =
    "<!-- The rest of this page is generated from the presets. -->\n";

fn render_preset_tables() -> String {
    let mut table = "\n| Preset | Sender | The signature covers | Retries | Tested against |\n\
                     |---|---|---|---|---|\n"
        .to_owned();
    let mut secrets =
        "\n## Secrets and notes\n\n| Preset | `secret` is | Note |\n|---|---|---|\n".to_owned();
    for Preset { name, about, .. } in Preset::list_all() {
        let ProviderInfo { title, secret, covers, retries, tested, note } = about;
        table += &format!("| `{name}` | {title} | {covers} | {retries} | {tested} |\n");
        secrets += &format!("| `{name}` | {secret} | {} |\n", note.unwrap_or_default());
    }
    table + &secrets
}

#[test]
fn provider_table_is_up_to_date() {
    let path = get_repository_path("docs/providers.md");
    let page = fs::read_to_string(&path).unwrap();
    let expected = format!(
        "{}{GENERATED_SECTION_MARKER}{}",
        page.split_once(GENERATED_SECTION_MARKER).unwrap().0,
        render_preset_tables()
    );
    if std::env::var_os("UPDATE_DOCS").is_some() {
        return fs::write(path, expected).unwrap();
    }
    assert!(page == expected, "docs/providers.md is out of date; run this test with UPDATE_DOCS=1");
}

#[tokio::test]
async fn providers_command_lists_and_prints_presets() {
    let gateway = Gateway::new_stopped("");
    assert_eq!(
        gateway.run_command(&["providers"]).await.expect_success().lines().count(),
        1 + Preset::list_names().count()
    );
    assert!(
        gateway
            .run_command(&["providers", "line"])
            .await
            .expect_success()
            .contains("event.webhookEventId")
    );
}

#[tokio::test]
async fn documented_custom_provider_is_under_fifteen_lines_and_works() {
    let page = fs::read_to_string(get_repository_path("docs/sources.md")).unwrap();
    let settings = page.split("```toml\n").nth(1).unwrap().split("```").next().unwrap();
    assert!(settings.lines().count() < 15);
    let mut gateway = Gateway::new_stopped(settings);
    gateway.env.push(("COURIER_SECRET".into(), "s3cret".into()));
    gateway.restart().await;

    let now = jiff::Timestamp::now().as_second();
    let body = r#"{"event_id":"e1","status":"picked_up","parcel":{"id":"TH01"}}"#;
    for (secret, status) in [("s3cret", 200), ("s3cret", 200), ("guess", 401)] {
        let key = hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes());
        let signature = hex::encode(hmac::sign(&key, format!("{now}.{body}").as_bytes()));
        let post = gateway.client.post(gateway.build_public_url("/in/courier")).body(body);
        let post = post.header("x-courier-signature", format!("t={now},v1={signature}"));
        assert_eq!(post.send().await.unwrap().status(), status);
    }
    let events = gateway.list_items("/api/events").await;
    assert_eq!((events.len(), &events[0]["repeats"]), (1, &1.into()));
    assert_eq!((&events[0]["type"], &events[0]["object"]), (&"picked_up".into(), &"TH01".into()));
}
