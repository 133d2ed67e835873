//! The commands on a terminal, and in a pipe.

use std::process::Stdio;

use tokio::io::AsyncWriteExt;

use super::*;

/// Runs `line` on a pseudo-terminal with `input` as stdin, and returns the terminal's output.
pub async fn run_on_terminal(gateway: &Gateway, line: &str, input: &str) -> String {
    let line = format!("stty cols 100 rows 24; '{}' {line}", env!("CARGO_BIN_EXE_hookonce"));
    let mut script = tokio::process::Command::new("script");
    script.args(["--quiet", "--command", &line, "/dev/null"]).current_dir(gateway.resolve_path(""));
    script
        .envs(gateway.env.iter().cloned())
        .env("TERM", "xterm")
        .env("SHELL", "/bin/sh")
        .env_remove("NO_COLOR");
    let mut script =
        script.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
    let mut stdin = script.stdin.take().unwrap();
    stdin.write_all(input.as_bytes()).await.unwrap();
    let output = tokio::time::timeout(from_millis(120_000), script.wait_with_output()).await;
    String::from_utf8_lossy(&output.unwrap().unwrap().stdout).into_owned()
}

#[tokio::test]
async fn terminal_shows_confirmation_prompt_and_progress() {
    let once = build_route("seen", "line", "queue") + "once = 'hook.id'";
    let gateway = Gateway::start(
        &(build_source_settings() + "[destinations.queue]\ntype = 'pull'\n" + &once),
    )
    .await;
    send_texts(&gateway, 0..3).await;

    let output = run_on_terminal(&gateway, "discard --state pending", "\n").await;
    assert!(output.contains("discard 3 pending deliveries? [y/N]"), "{output}");
    assert_eq!(get_delivery_count(&gateway, "pending").await, 3);
    let output = run_on_terminal(&gateway, "discard --state pending --applied", "Yes\n").await;
    assert!(output.contains("░ 0%") && output.contains("3 done"), "{output}");

    std::fs::write(gateway.resolve_path("bank.csv"), "key\ne0\ne1\ne2\n").unwrap();
    let reconcile = "reconcile bank.csv --route seen --key key";
    let output = run_on_terminal(&gateway, reconcile, "").await;
    assert!(output.contains("reading the file") && output.contains("Equal: 3"), "{output}");
    assert_eq!(run_command_line(&gateway, reconcile).await.stderr, "");
}

#[tokio::test]
async fn closed_stdout_pipe_does_not_change_exit_code() {
    let gateway = Gateway::start(&build_source_settings()).await;
    gateway.create_sender("shop").send_expecting_ack("{}").await;
    for (arguments, code) in
        [(&["status", "--check"][..], 3), (&["check"], 0), (&["objects", "o1", "--json"], 1)]
    {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let mut command = tokio::process::Command::from(gateway.build_command(arguments));
        assert_eq!(
            command.stdout(writer).status().await.unwrap().code(),
            Some(code),
            "{arguments:?}"
        );
    }
}

#[tokio::test]
async fn event_with_numeric_id_is_found_by_id() {
    let gateway = Gateway::start(&build_source_settings()).await;
    gateway
        .create_sender("line")
        .send_expecting_ack(build_line_batch(&[build_line_text_event("815000123", "")]))
        .await;
    assert_eq!(run_json_command(&gateway, "events 815000123").await["id"], "815000123");
    assert!(
        run_command_line(&gateway, "events 815000124")
            .await
            .expect_failure()
            .contains("there is no event")
    );
}
