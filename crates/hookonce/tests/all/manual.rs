//! The manual's settings, commands, links and examples.

use std::fs;
use std::path::{Path, PathBuf};

use hookonce_core::sql_template::Dialect;
use hookonce_testkit::get_repository_path;
use hookonce_testkit::servers::{Port, TestDatabase};
use regex::Regex;
use tokio::process::Command;

use crate::support::*;

fn read_manual_pages() -> Vec<(PathBuf, String)> {
    let directories =
        ["", "docs", "examples/shop"].map(|name| fs::read_dir(get_repository_path(name)).unwrap());
    let files = directories.into_iter().flatten().map(|entry| entry.unwrap().path());
    let pages = files.filter(|file| file.extension().is_some_and(|extension| extension == "md"));
    pages.map(|file| (file.clone(), fs::read_to_string(file).unwrap())).collect()
}

fn find_captures(pattern: &str, text: &str) -> Vec<String> {
    Regex::new(pattern)
        .unwrap()
        .captures_iter(text)
        .map(|captures| captures[1].to_owned())
        .collect()
}

fn extract_code_blocks(language: &str, text: &str) -> Vec<String> {
    find_captures(&format!("(?s)```{language}\n(.*?)```"), text)
}

#[tokio::test]
async fn documented_settings_pass_check_and_schema_validation() {
    let directory = tempfile::tempdir().unwrap();
    let mut examples: Vec<_> = read_manual_pages()
        .iter()
        .flat_map(|(_, text)| extract_code_blocks("toml", text))
        .collect();
    examples.retain(|block| block.contains("[sources."));
    examples.push(fs::read_to_string(get_repository_path("deploy/hookonce.toml")).unwrap());
    assert!(examples.len() > 8);
    let mut validate = std::process::Command::new(get_repository_path("target/venv/bin/python"));
    validate
        .current_dir(&directory)
        .arg(get_repository_path("tests/validate_settings.py"))
        .arg("schema.json");
    for (number, settings) in examples.iter().enumerate() {
        let file = format!("{number}.toml");
        fs::write(directory.path().join(&file), settings).unwrap();
        let mut check = build_hookonce_command(directory.path());
        for name in find_captures(r"\$\{(\w+)\}", settings) {
            let value = match () {
                () if name.contains("DATABASE") => "sqlite://shop.db".into(),
                () if name.ends_with("URL") => "http://127.0.0.1:9".into(),
                () if name.ends_with("TOKEN") => format!("the-value-of-the-variable-{name}"),
                () => APP_SECRET.into(),
            };
            check.env(name, value);
        }
        check.args(["check", "--config", &file]);
        let run = CommandOutput::from_command(check).await;
        assert_eq!(run.code, 0, "{settings}\n{}", run.stderr);
        validate.arg(file);
    }
    let mut schema = build_hookonce_command(directory.path());
    schema.arg("schema");
    fs::write(
        directory.path().join("schema.json"),
        CommandOutput::from_command(schema).await.expect_success(),
    )
    .unwrap();
    fs::write(directory.path().join("bad.toml"), examples[0].clone() + "\nmisspelt = 1").unwrap();
    validate.arg("bad.toml");
    let errors = CommandOutput::from_command(validate).await.expect_failure();
    assert!(errors.lines().all(|line| line.starts_with("bad.toml")), "{errors}");
}

#[tokio::test]
async fn every_command_and_option_in_the_docs_exists() {
    let mut invocations = Vec::new();
    for (_, text) in read_manual_pages() {
        invocations.extend(find_captures("`hookonce ([^`]+)`", &text));
        for block in extract_code_blocks("sh", &text) {
            invocations.extend(find_captures("(?m)^hookonce (.+)", &block.replace("\\\n", " ")));
        }
    }
    invocations.sort();
    invocations.dedup();
    assert!(invocations.len() > 40);
    for invocation in invocations {
        // `help` accepts only subcommands, so prefixes of `words` are tried from longest to shortest.
        let words: Vec<_> =
            invocation.split_whitespace().take_while(|word| !word.starts_with('-')).collect();
        let mut help = String::new();
        for count in (1..=words.len().min(3)).rev() {
            let mut command = build_hookonce_command(Path::new("/"));
            command.arg("help").args(&words[..count]);
            help += &CommandOutput::from_command(command).await.stdout;
        }
        assert!(!help.is_empty() || words.is_empty(), "hookonce {invocation}");
        for option in find_captures(r" (--[a-z-]+)", &invocation) {
            assert!(
                help.contains(&option) || option == "--help",
                "hookonce {invocation}: {option}"
            );
        }
    }
}

#[test]
fn every_link_target_exists() {
    for (file, text) in read_manual_pages() {
        for link in find_captures(r"\]\(([^):]+)\)", &text) {
            let (path, anchor) = link.split_once('#').unwrap_or((&link, ""));
            let target = if path.is_empty() { file.clone() } else { file.with_file_name(path) };
            assert!(target.exists(), "{}: {link}", file.display());
            if !anchor.is_empty() {
                let headings = find_captures("(?m)^#+ (.+)", &fs::read_to_string(target).unwrap());
                let slug = |heading: &String| {
                    heading.to_lowercase().replace(['`', ',', ':'], "").replace(' ', "-")
                };
                assert!(
                    headings.iter().any(|heading| slug(heading) == anchor),
                    "{}: {link}",
                    file.display()
                );
            }
        }
    }
}

#[tokio::test]
async fn getting_started_commands_work_as_documented() {
    let directory = tempfile::tempdir().unwrap();
    let ports = [Port::reserve_unused(), Port::reserve_unused()];
    let [public, admin] = ports.each_ref().map(Port::get_address);
    let text = fs::read_to_string(get_repository_path("docs/start.md")).unwrap();
    let mut servers = Vec::new();
    let mut output = String::new();
    for line in find_captures("(?m)^hookonce (.+)", &extract_code_blocks("sh", &text).concat()) {
        let mut command = build_hookonce_command(directory.path());
        command.args(line.split(' '));
        if line.starts_with("init") {
            command.args(["--listen", &public, "--admin-listen", &admin]);
        }
        if line == "serve" {
            servers.push(spawn_server(command, &ports[1]).await);
        } else {
            output += &CommandOutput::from_command(command).await.expect_success();
        }
    }
    assert_eq!(find_captures(r"app +(pending) ", &output).len(), 1, "{output}");
    assert!(output.contains("accepted") && output.contains("/#/login/"), "{output}");
}

#[tokio::test(flavor = "multi_thread")]
async fn example_receivers_are_idempotent_and_reject_wrong_secret() {
    for file in ["receiver.js", "receiver.py", "receiver.php"] {
        let port = Port::reserve_unused();
        let address = port.get_address();
        let (mut command, dialect) = match file {
            "receiver.js" => (Command::new("node"), Dialect::Postgres),
            "receiver.py" => {
                (Command::new(get_repository_path("target/venv/bin/python")), Dialect::Sqlite)
            }
            _ => (Command::new("php"), Dialect::Sqlite),
        };
        let shop = TestDatabase::with_shared_server(dialect);
        command.args(["-S", &address].iter().filter(|_| file.ends_with("php")));
        command
            .arg(get_repository_path("examples/receivers").join(file))
            .env("APP_SECRET", APP_SECRET);
        command
            .env("DATABASE_URL", shop.get_url())
            .env("DATABASE", shop.get_url().replace("sqlite://", ""));
        command.env("PORT", port.number.to_string());
        let _receiver = spawn_server(command, &port).await;

        let url = format!("http://{address}/hooks");
        let wrong_secret_destination = build_http_destination("stranger", &url)
            .replace(APP_SECRET, SHOP_SECRET)
            + "retry = []\n";
        let settings = build_forwarding_settings(&url, "")
            + &wrong_secret_destination
            + &build_route("stranger", "shop", "stranger");
        let gateway = Gateway::start(&settings).await;
        gateway.create_sender("shop").send_expecting_ack(build_order_event("ก", 1, 1)).await;
        gateway.wait_until_drained().await;
        let delivered = &gateway.list_items("/api/deliveries?state=delivered").await[0];
        gateway.run_command(&["replay", delivered["id"].as_str().unwrap()]).await.expect_success();
        gateway.wait_until_drained().await;

        assert_eq!(gateway.get_metric("attempts_total", "delivered").await, 2, "{file}");
        assert_eq!(gateway.get_metric("deliveries", "dead").await, 1, "{file}");
        assert_eq!(
            shop.execute_sql("SELECT body FROM effects"),
            build_order_event("ก", 1, 1),
            "{file}"
        );
    }
}
