//! Snapshots of the names that users' scripts depend on. clap, serde and schemars derive many of them
//! from Rust identifiers, so a rename could change one unnoticed. Descriptions are left out.
//!
//! `UPDATE_EXPECT=1 ./test public_names` rewrites the snapshots after an intended change.

use std::collections::BTreeSet;
use std::fmt::Write;

use expect_test::expect_file;
use regex::Regex;
use serde_json::Value;

use crate::support::*;

const SETTINGS: &str = r#"
    sources.shop = { provider = "token", secret = "token-of-the-shop", id = "event.id" }
    destinations.books = { type = "sql", url = "sqlite://books.db" }
    routes.all = { from = "shop", to = "books", sql = "SELECT 1" }
"#;

#[tokio::test]
async fn commands_and_flags_match_their_snapshot() {
    let gateway = Gateway::new_stopped("");
    let subcommand_pattern = Regex::new(r"(?m)^  ([a-z][\w-]*) ").unwrap();
    let name_pattern = Regex::new(
        r"(?m)^Usage: .*|^ {2,6}(-\w, )?--[\w-]+( <[^>]+>)?|env: \w+|\[(default|possible values|alias\w*): [^\]]*\]",
    )
    .unwrap();
    let mut snapshot = String::new();
    let mut pending_commands = vec![String::new()];
    while let Some(command) = pending_commands.pop() {
        let arguments: Vec<_> = command.split_whitespace().chain(["-h"]).collect();
        let help = gateway.run_command(&arguments).await.expect_success();
        let subcommands = subcommand_pattern.captures_iter(&help).map(|found| found[1].to_owned());
        pending_commands.extend(
            subcommands.filter(|name| name != "help").map(|name| format!("{command} {name}")),
        );
        let names: Vec<_> = name_pattern.find_iter(&help).map(|it| it.as_str().trim()).collect();
        writeln!(snapshot, "{}", names.join(" ")).unwrap();
    }
    expect_file!["snapshots/commands.txt"].assert_eq(&snapshot);
}

#[tokio::test]
async fn settings_schema_matches_its_snapshot() {
    let schema = Gateway::new_stopped("").run_command(&["schema"]).await.expect_success();
    let snapshot = format_document(serde_json::from_str(&schema).unwrap(), 2);
    expect_file!["snapshots/settings_schema.txt"].assert_eq(&snapshot);
}

#[tokio::test]
async fn openapi_document_matches_its_snapshot() {
    let document = Gateway::start(SETTINGS).await.get_json("/api/openapi.json").await;
    expect_file!["snapshots/openapi.txt"].assert_eq(&format_document(document, 3));
}

#[tokio::test]
async fn metric_names_and_labels_match_their_snapshot() {
    let mut gateway = Gateway::new_stopped(SETTINGS);
    rusqlite::Connection::open(gateway.resolve_path("books.db")).unwrap();
    gateway.restart().await;
    for token in ["token-of-the-shop", "wrong"] {
        let request = gateway.client.post(gateway.build_public_url("/in/shop")).bearer_auth(token);
        fetch_status(request.body(r#"{"id": "1"}"#)).await;
    }
    wait_until("a delivery is timed", async || {
        gateway.get_metric("delivery_seconds_count", "").await > 0
    })
    .await;
    let response = gateway.client.get(gateway.build_admin_url("/metrics")).send().await.unwrap();
    let text = response.text().await.unwrap();
    let value_pattern = Regex::new(r#"="[^"]*"| [\d.e-]+$"#).unwrap();
    let lines = text.lines().filter(|line| !line.starts_with("# HELP"));
    let names: BTreeSet<_> = lines.map(|line| value_pattern.replace_all(line, "") + "\n").collect();
    expect_file!["snapshots/metrics.txt"].assert_eq(&names.into_iter().collect::<String>());
}

/// Gives one line to each value that is nested `depth` objects deep.
fn format_document(mut document: Value, depth: usize) -> String {
    remove_descriptions(&mut document);
    let mut snapshot = String::new();
    write_values(&mut snapshot, "", &document, depth);
    snapshot
}

fn write_values(snapshot: &mut String, path: &str, value: &Value, depth: usize) {
    match value.as_object().filter(|_| depth > 0) {
        Some(members) => {
            for (name, member) in members {
                write_values(snapshot, &format!("{path}{name} "), member, depth - 1);
            }
        }
        None => writeln!(snapshot, "{path}{value}").unwrap(),
    }
}

fn remove_descriptions(value: &mut Value) {
    match value {
        Value::Object(members) => {
            members.retain(|name, member| {
                !(member.is_string() && ["description", "summary"].contains(&name.as_str()))
            });
            members.values_mut().for_each(remove_descriptions);
        }
        Value::Array(items) => items.iter_mut().for_each(remove_descriptions),
        _ => {}
    }
}
