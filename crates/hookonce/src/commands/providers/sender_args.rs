//! Options and parsers shared by `send`, `verify` and `drill`.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, anyhow};
use hookonce_core::settings::{Secret, Secrets, Settings, SourceWithRoutes};
use hookonce_core::source::{SampleTemplate, Source, SourceSettings};
use reqwest::Url;
use reqwest::header::{HeaderName, HeaderValue};

use crate::settings_file;

/// Selects the provider and the signing secret.
#[derive(clap::Args)]
pub struct SenderArgs {
    /// The preset; `hookonce providers` lists them
    #[arg(long, required_unless_present = "source")]
    provider: Option<String>,
    /// The signing secret, token or public key
    #[arg(long, env = "HOOKONCE_SECRET", hide_env_values = true, allow_hyphen_values = true)]
    secret: Option<String>,
    /// A source of the settings file, instead of --provider and --secret
    #[arg(long, conflicts_with = "provider")]
    source: Option<String>,
    /// Lazada's app key
    #[arg(long)]
    app_key: Option<String>,
    /// The endpoint's id, for Standard Webhooks v2a
    #[arg(long)]
    endpoint_id: Option<String>,
}

impl SenderArgs {
    /// The signed URL is `public_url`, else the source's own, else `endpoint`.
    pub fn build_source(
        self,
        file: &Path,
        public_url: Option<String>,
        endpoint: Option<&Url>,
    ) -> anyhow::Result<Source> {
        let mut settings = match &self.source {
            Some(name) => {
                find_source(&settings_file::load_settings(file)?, name)?.source.settings().clone()
            }
            None => SourceSettings { provider: self.provider, ..SourceSettings::default() },
        };
        let secret = self.secret.map(|secret| Secrets(vec![Secret::new(secret)]));
        settings.secret = secret.or(settings.secret);
        settings.app_key = self.app_key.or(settings.app_key);
        settings.endpoint_id = self.endpoint_id.or(settings.endpoint_id);
        settings.public_url = public_url.or(settings.public_url).or(endpoint.map(Url::to_string));
        let has_url = settings.public_url.is_some();
        // Nothing is fetched here, so a sender's public key must be given as the secret.
        (settings.confirm_orders, settings.api_url) = (Some(false), None);
        Source::new(self.source.as_deref().unwrap_or("given"), settings).map_err(|error| {
            match &*error.key {
                "public_url" if !has_url => {
                    anyhow!("this provider signs the URL; give the one registered there with --url")
                }
                "api_url" => anyhow!("give the provider's public key with --secret"),
                "public_url" => anyhow!("write the URL in full, like https://example.com/webhooks"),
                key => {
                    let option = format!("--{}", key.replace('_', "-"));
                    anyhow!(error.message.replace(&format!("`{key}`"), &option))
                }
            }
        })
    }
}

pub fn find_source<'a>(settings: &'a Settings, name: &str) -> anyhow::Result<&'a SourceWithRoutes> {
    let names = || settings.sources.keys().cloned().collect::<Vec<_>>().join(", ");
    let found = settings.sources.get(name).map(|source| &**source);
    found.with_context(|| format!("there is no source `{name}`; the settings have {}", names()))
}

/// Returns the sample of `source`, with the event from `file` if one is given.
pub fn load_sample(source: &Source, file: Option<&Path>) -> anyhow::Result<SampleTemplate> {
    let sample = source.get_sample_template().clone();
    let Some(file) = file else { return Ok(sample) };
    let event = String::from_utf8(read_file_or_stdin(file)?)
        .with_context(|| format!("{} is not UTF-8; save it as that", file.display()))?;
    Ok(sample.with_event(event.trim_start_matches('\u{feff}').into()))
}

/// `-` is standard input.
pub fn read_file_or_stdin(file: &Path) -> anyhow::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let result = match file.to_str() {
        Some("-") => std::io::stdin().read_to_end(&mut bytes).map(|_| bytes),
        _ => std::fs::read(file),
    };
    result.with_context(|| format!("cannot read {}", file.display()))
}

pub fn parse_header(text: &str) -> Result<(HeaderName, HeaderValue), &'static str> {
    let parts = text.split_once(':').and_then(|(name, value)| {
        Some((name.trim().parse().ok()?, HeaderValue::from_bytes(value.trim().as_bytes()).ok()?))
    });
    parts.ok_or("write a header as 'Name: value'")
}

pub fn parse_http_url(text: &str) -> Result<Url, &'static str> {
    let url = text.parse::<Url>().ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    url.ok_or("write the URL in full, like http://127.0.0.1:3000/webhooks")
}
