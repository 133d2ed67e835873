//! The settings that `init` starts from: a recipe of several routes, or a plain file for any preset.

use anyhow::anyhow;
use hookonce_core::source::{BuiltinHandshake, Preset};

macro_rules! file {
    ($path:literal) => {
        include_str!(concat!("../../../recipes/", $path))
    };
}

pub const RECIPE_NAMES: &str = "line-meta, paygate, stripe and omise";

pub struct Recipe {
    /// The preset of the first source.
    pub preset: Preset,
    /// The settings text, with `${NAME}` for each value that the user supplies.
    pub settings: String,
    /// The files to write next to the settings file, as `(name, content)`.
    pub files: &'static [(&'static str, &'static str)],
    /// Example commands, without the leading `hookonce`.
    pub example_commands: &'static [&'static str],
}

impl Recipe {
    /// `handler_url` is the URL of a handler that receives every event.
    pub fn from_name(name: &str, handler_url: Option<&str>) -> anyhow::Result<Recipe> {
        let provider = if name == "line-meta" { "line" } else { name };
        let preset =
            Preset::from_name(provider).map_err(|error| anyhow!("{error}, or line-meta"))?;
        let forward = handler_url.map(|url| render_forwarding_settings(&preset, url));
        let (settings, files, trials): (String, &[_], &[_]) = match (name, forward) {
            ("line-meta", forward) => (
                file!("line-meta/hookonce.toml").to_owned() + &forward.unwrap_or_default(),
                &[
                    ("sale.json", file!("line-meta/sale.json")),
                    ("tap.txt", file!("line-meta/tap.txt")),
                ],
                &["send shop --file sale.json --copies 3", "send line --event tap.txt"],
            ),
            ("paygate", None) => (
                file!("paygate/hookonce.toml").into(),
                &[
                    ("tables.postgres.sql", file!("paygate/tables.postgres.sql")),
                    ("tables.mysql.sql", file!("paygate/tables.mysql.sql")),
                    ("tables.sqlite.sql", file!("paygate/tables.sqlite.sql")),
                ],
                &[],
            ),
            ("stripe", None) => (
                file!("stripe/hookonce.toml").into(),
                &[("tables.sql", file!("tables.sql"))],
                &["send --copies 3"],
            ),
            ("omise", None) => (
                file!("omise/hookonce.toml").into(),
                &[("tables.sql", file!("tables.sql"))],
                &["send --copies 3"],
            ),
            (_, forward) => (
                render_source_settings(&preset)
                    + &forward.unwrap_or_else(|| render_pull_settings(&preset)),
                &[],
                if preset.can_sign() { &["send --copies 3"] } else { &[] },
            ),
        };
        Ok(Recipe { preset, settings, files, example_commands: trials })
    }

    /// The script that creates the recipe's tables in SQLite.
    pub fn find_sqlite_schema(&self) -> Option<&'static str> {
        let is_sqlite_script = |name: &str| matches!(name, "tables.sql" | "tables.sqlite.sql");
        self.files.iter().find(|(name, _)| is_sqlite_script(name)).map(|(_, script)| *script)
    }
}

fn render_source_settings(preset: &Preset) -> String {
    let Preset { name, about, settings, .. } = preset;
    let note = about.note.as_ref().map(|note| format!("# {note}\n")).unwrap_or_default();
    let limit = match *name {
        "github" => "body_bytes_max = 26214400         # GitHub sends up to 25 MB\n",
        _ => "",
    };
    let mut text = format!(
        r#"# {title}: register https://YOUR-HOST/in/{name} as the webhook URL.
# The signature covers: {covers}. Retries: {retries}.
{note}
listen       = "0.0.0.0:8080"     # public: /in/{name} and /healthz, nothing else
admin_listen = "127.0.0.1:8081"   # the console, the admin API and /metrics
store        = "hookonce-data"    # a folder, or "postgres://…"
{limit}
# `hookonce providers {name}` prints the preset. Any of its keys can be set here instead.
[sources.{name}]
provider   = "{name}"
"#,
        title = about.title,
        covers = about.covers,
        retries = about.retries,
    );
    let mut add_setting = |key: &str, value: &str, comment: &str| {
        text += &format!("{key:10} = \"{value}\"   # {comment}\n");
    };
    let is_signed = |placeholder: &str| {
        let schemes = settings.signature.as_deref().unwrap_or_default();
        let mut accepted = schemes.iter().filter(|scheme| !scheme.send_only);
        accepted.all(|scheme| scheme.signed.as_ref().is_some_and(|s| s.contains(placeholder)))
    };
    if settings.order.is_some() {
        add_setting("api_url", "${PAY_API_URL}", "the signing keys come from here");
        add_setting("api_key", "${PAY_API_KEY}", "to confirm that an order is yours");
        add_setting("api_secret", "${PAY_API_SECRET}", "signs those calls");
    } else {
        add_setting("secret", "${WEBHOOK_SECRET}", &about.secret);
    }
    if is_signed("url}") {
        let url = format!("https://hooks.example.com/in/{name}");
        add_setting("public_url", &url, "exactly as you register it: it is signed");
    }
    if is_signed("{app_key}") {
        add_setting("app_key", "100000", "your app's key: it is signed");
    }
    if is_signed("{endpoint_id}") {
        add_setting("endpoint_id", "ep_example", "the sender's id for this endpoint: it is signed");
    }
    if settings.handshake.as_ref().is_some_and(|it| it.builtin == Some(BuiltinHandshake::Meta)) {
        add_setting(
            "verify_token",
            "${VERIFY_TOKEN}",
            "enter the same text in Meta's webhook settings",
        );
    }
    text
}

fn render_forwarding_settings(preset: &Preset, url: &str) -> String {
    let destination = render_http_destination(preset, url, "${APP_SECRET}");
    format!("\n[destinations.app]\n{destination}{}", render_route(preset))
}

fn render_pull_settings(preset: &Preset) -> String {
    let http_alternative =
        render_http_destination(preset, "http://127.0.0.1:3000/webhooks", "whsec_…");
    let http_alternative: String =
        http_alternative.lines().map(|line| format!("# {line}\n")).collect();
    format!(
        r#"
# Deliveries wait here until your application fetches them from /api/pull/app/lease.
[destinations.app]
type = "pull"
# To have them posted to your handler, write this instead:
{http_alternative}{}"#,
        render_route(preset)
    )
}

fn render_http_destination(preset: &Preset, url: &str, secret: &str) -> String {
    let signing = if preset.can_sign() {
        "sign = \"source\"   # as the provider signs, so an existing handler needs no change".into()
    } else {
        format!("secret = \"{secret}\"   # verify it with any Standard Webhooks library")
    };
    format!("type = \"http\"\nurl  = {}\n{signing}\n", serde_json::Value::from(url))
}

fn render_route(preset: &Preset) -> String {
    format!(
        r#"
# Every event, without its repeats. `when` narrows that, and `once` makes several into one effect.
[routes.all]
from = "{}"
to   = "app"
"#,
        preset.name
    )
}
