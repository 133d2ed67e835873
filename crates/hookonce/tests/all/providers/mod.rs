//! Presets, official SDKs and the drill.

mod docs;
mod drill;
mod init;
mod recipes;
mod replays;
mod sdks;
mod verify;

use std::fs;

use hookonce_core::source::Preset;

use crate::support::*;

/// Valid as text, as hex and as base64.
const SECRET: &str = "00112233445566778899aabbccddeeff";
const PUBLIC_URL: &str = "https://hooks.example.com/in";

fn list_shared_secret_presets() -> Vec<&'static str> {
    Preset::list_all().filter(Preset::can_sign).map(|preset| preset.name).collect()
}

/// Builds a source for each of `presets`, which forwards in the provider's own format to `/<preset>` of
/// `app`. `destination_settings` is appended to each destination's table.
fn build_preset_proxy_settings(
    app: &MockReceiver,
    presets: &[&str],
    destination_settings: &str,
) -> String {
    let build_tables = |name: &&str| {
        format!(
            "[sources.{name}]\nprovider = '{name}'\nsecret = '{SECRET}'\n\
             public_url = '{PUBLIC_URL}'\napp_key = '1042'\n\
             [destinations.{name}]\ntype = 'http'\nsign = 'source'\nurl = '{}/{name}'\n{destination_settings}\n{}",
            app.url,
            build_route(name, name, name)
        )
    };
    presets.iter().map(build_tables).collect()
}

/// Returns a stopped gateway with the settings that `hookonce init` writes, plus the tests' admin token.
pub async fn run_init_command(arguments: &[&str], env: &[(&str, &str)]) -> Gateway {
    let mut gateway = Gateway::new_stopped("");
    gateway.env.extend(env.iter().map(|(name, value)| (name.to_string(), value.to_string())));
    let file = gateway.resolve_path("hookonce.toml");
    let token = fs::read_to_string(&file).unwrap().lines().last().unwrap().to_owned();
    fs::remove_file(&file).unwrap();
    let [public, admin] = [gateway.build_public_url(""), gateway.build_admin_url("")];
    let addresses = ["init", "--listen", &public[7..], "--admin-listen", &admin[7..]];
    gateway.run_command(&[&addresses, arguments].concat()).await.expect_success();
    fs::write(&file, format!("{token}\n{}", fs::read_to_string(&file).unwrap())).unwrap();
    gateway
}
