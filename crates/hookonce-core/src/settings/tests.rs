use std::path::Path;

use super::*;

struct MockEnvironment;

impl Environment for MockEnvironment {
    fn get_variable(&self, name: &str) -> Option<String> {
        (name == "TOKEN").then(|| "from-the-environment".into())
    }

    fn read_file(&self, path: &Path) -> std::io::Result<String> {
        let found =
            (path == Path::new("etc/token.txt")).then(|| "\u{feff}from-a-token-file\r\n".into());
        found.ok_or(std::io::ErrorKind::NotFound.into())
    }
}

const BASE_SETTINGS: &str = r#"[sources.shop]
provider = "token"
secret = "${TOKEN}"
id = 'event.id'
object = 'event.order'
version = 'event.v'
[destinations.out]
type = "pull"
[routes.r]
from = "shop"
to = "out"
"#;

fn parse_settings(text: &str) -> Result<Settings, SettingsError> {
    Settings::from_toml(text, Path::new("etc/hookonce.toml"), &MockEnvironment)
}

#[test]
fn variables_files_and_paths_are_resolved() {
    let text = format!(
        "admin_token = \"${{TOKEN}}$${{x}}\"\napp_token = \"file:token.txt\"\n{BASE_SETTINGS}"
    );
    let saved_on_windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    for settings in [parse_settings(&text).unwrap(), parse_settings(&saved_on_windows).unwrap()] {
        assert_eq!(settings.server.admin_token, Some(Secret::new("from-the-environment${x}")));
        assert_eq!(settings.server.app_token, Some(Secret::new("from-a-token-file")));
        assert_eq!(settings.store, StoreLocation::Directory("etc/hookonce-data".into()));
        assert!(settings.find_route("r").unwrap().ordered);
        assert!(!format!("{settings:?}").contains("from-the-environment"));
    }
}

#[test]
fn validation_error_reports_its_line_and_remedy() {
    for (added, expected) in [
        ("wen = 'true'", ":12: routes.r: unknown field `wen`, expected one of `from`"),
        ("when = 'evnt.x'", ":12: routes.r: `when`: unknown name `evnt`"),
        ("when = “x”", "curly quotes"),
        ("once = 'delta'", ":12: routes.r: `once`: `delta` is not available"),
        ("balance = 'event.n'\nwhen = 'true'", ":13: routes.r: `when`: a `balance` route must see"),
        ("balance = 'event.n'\nonce = 'event.id'", ":13: routes.r: `once`"),
        ("balance = 'event.n'\nstale = 'deliver'", ":13: routes.r: `stale`"),
        ("scope = '${NOPE}'", ":12: routes.r: `scope`: the environment variable NOPE is not set"),
        (
            "[routes.b]\nfrom = 'shp'\nto = 'out'",
            ":13: routes.b: `from`: there is no source `shp`; there are `shop`",
        ),
        (
            "[routes.b]\nfrom = 'shop'\nto = 'out'\nscope = 'r'",
            ":15: routes.b: `scope`: route `r` has the same",
        ),
        (
            "[destinations.b]\ntype = 'http'\nurl = 'http://x'",
            ":12: destinations.b: `secret`: it is missing",
        ),
        (
            "[destinations.b]\ntype = 'pull'\ntimeout = 15",
            ":14: destinations.b: `timeout`: write a length of time",
        ),
        ("[destinations.b]\ntype = 'ftp'", ":13: destinations.b: `type`: unknown variant `ftp`"),
        ("[sources.open]\nprovider = 'line'", ":12: sources.open: `secret`"),
        ("[sources.'a b']\nprovider = 'line'", "a name is"),
        ("[keep]\nkeys = '1d'", "at least as long as bodies"),
    ] {
        let error = parse_settings(&format!("{BASE_SETTINGS}{added}")).unwrap_err().to_string();
        assert!(
            error.starts_with("etc/hookonce.toml:") && error.contains(expected),
            "{added}\n{error}"
        );
    }
}

#[test]
fn unquoted_secret_is_not_leaked_in_the_error() {
    let error = parse_settings(&format!("admin_token = 73514628\n{BASE_SETTINGS}"))
        .unwrap_err()
        .to_string();
    assert_eq!(error, "etc/hookonce.toml:1: `admin_token`: write it as text in quotes");
}

#[test]
fn fingerprint_depends_on_routes_but_not_secrets() {
    let fingerprint = |text: &str| parse_settings(text).unwrap().compute_fingerprint();
    assert_eq!(
        fingerprint(BASE_SETTINGS),
        fingerprint(&BASE_SETTINGS.replace("${TOKEN}", "another-long-secret"))
    );
    assert_ne!(fingerprint(BASE_SETTINGS), fingerprint(&format!("{BASE_SETTINGS}when = 'true'")));
}
