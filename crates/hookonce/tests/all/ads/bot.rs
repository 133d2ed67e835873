//! An existing LINE bot, behind the gateway.

use hookonce_sandbox::line::events::{build_edge_case_events, build_text_event, format_user_id};
use hookonce_testkit::get_repository_path;
use hookonce_testkit::servers::Port;

use super::*;

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn official_sdk_bot_receives_each_event_once_and_can_reply() {
    let port = Port::reserve_unused();
    let bot_url = port.get_url();
    let arguments = ["line", "--to", &format!("{bot_url}/callback")];
    let mut gateway = run_init_command(&arguments, &[("WEBHOOK_SECRET", LINE_SECRET)]).await;
    gateway.restart().await;
    let line = start_unreliable_line(&gateway).await;
    let mut bot = tokio::process::Command::new("node");
    bot.arg(get_repository_path("tests/sdk/line-bot.js"));
    bot.args([&port.number.to_string(), LINE_SECRET, line.url()]);
    let _bot = spawn_server(bot, &port).await;

    let mut expected_texts: Vec<_> = (10..60).map(|number| format!("สั่ง {number} ชิ้น 🙏")).collect();
    let texts = expected_texts.iter().zip(10..).map(|(message, number)| {
        build_text_event(&format_user_id(number), &number.to_string(), message)
    });
    assert_eq!(line.send_events(Vec::new()).await.unwrap().given_up, 0, "the Verify button");
    let sent = line.send_events(texts.chain(build_edge_case_events()).collect()).await.unwrap();
    assert!(sent.given_up == 0 && sent.redelivered > 0 && sent.repeated > 0, "{sent:?}");
    gateway.wait_until_drained().await;

    let handled = gateway.client.get(format!("{bot_url}/handled")).send().await.unwrap();
    assert_eq!(handled.json::<usize>().await.unwrap(), sent.events);
    let replies = line.list_messages().into_iter();
    let mut echoed: Vec<_> =
        replies.map(|reply| reply.messages[0]["text"].as_str().unwrap().to_owned()).collect();
    echoed.sort();
    expected_texts.push("โอนแล้วค่ะ 🙏".into());
    assert_eq!(echoed, expected_texts);
}
