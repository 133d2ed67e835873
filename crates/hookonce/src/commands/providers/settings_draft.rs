//! A recipe's settings, with placeholder values for unset environment variables.

use std::net::SocketAddr;

use hookonce_core::source::Preset;

use super::placeholders::{self, PlaceholderValue};
use super::recipe::Recipe;

pub const SECRETS_DIRECTORY: &str = "hookonce-secrets";

#[derive(Default)]
pub struct SettingsDraft {
    pub text: String,
    /// Secret files as `(path, content)`, with `path` relative to the settings file's directory.
    pub secrets: Vec<(String, String)>,
    pub environment_variables: Vec<String>,
}

impl SettingsDraft {
    pub fn new(
        recipe: &Recipe,
        listen: SocketAddr,
        admin_listen: SocketAddr,
    ) -> anyhow::Result<SettingsDraft> {
        let mut draft = SettingsDraft::default();
        for line in recipe.settings.split_inclusive('\n') {
            let parts = line.split_once('"').and_then(|(key, rest)| {
                let (value, comment) = rest.split_once('"')?;
                (!line.starts_with('#')).then_some((key, value, comment))
            });
            let Some((key, value, comment)) = parts else {
                draft.text += line;
                continue;
            };
            let variable = value.strip_prefix("${").and_then(|rest| rest.strip_suffix('}'));
            let value = match (key.trim_end_matches([' ', '=']), variable) {
                ("listen", _) => listen.to_string(),
                ("admin_listen", _) => admin_listen.to_string(),
                (_, Some(variable)) => draft.resolve_variable(variable, &recipe.preset)?,
                (_, None) => value.into(),
            };
            draft.text += &format!("{key}\"{value}\"{comment}");
        }
        Ok(draft)
    }

    /// Returns the value that replaces `${variable}`.
    fn resolve_variable(&mut self, variable: &str, preset: &Preset) -> anyhow::Result<String> {
        if std::env::var_os(variable).is_some_and(|value| !value.is_empty()) {
            self.environment_variables.push(variable.into());
            return Ok(format!("${{{variable}}}"));
        }
        Ok(match placeholders::generate_placeholder(variable, preset)? {
            PlaceholderValue::Plain(value) => value,
            PlaceholderValue::Secret(secret) => {
                let name = variable.strip_prefix("WEBHOOK").map(|end| preset.name.to_owned() + end);
                let path = format!(
                    "{SECRETS_DIRECTORY}/{}",
                    name.unwrap_or(variable.into()).to_lowercase()
                );
                self.secrets.push((path.clone(), secret));
                format!("file:{path}")
            }
        })
    }
}
