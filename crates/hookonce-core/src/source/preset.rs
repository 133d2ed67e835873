//! The presets that ship with Hookonce, one data file each.

use serde::Deserialize;

use super::{SampleTemplate, SourceSettings};

macro_rules! files {
    ($($name:literal)*) => {
        &[$(($name, include_str!(concat!("../../presets/", $name, ".toml")))),*]
    };
}

const PRESET_FILES: &[(&str, &str)] = files![
    "2c2p" "adyen" "adyen_header" "discord" "github" "gitlab" "hubspot" "hubspot_v1"
    "hubspot_v2" "lazada" "lemon_squeezy" "line" "linear" "mailgun" "messenger" "omise" "paddle"
    "paygate" "paystack" "razorpay" "sendgrid" "shopee" "shopify" "slack" "square"
    "standard_webhooks" "standard_webhooks_v2a" "stripe" "telegram" "token" "twilio" "whatsapp"
    "woocommerce" "xendit" "zoom"
];

/// The built-in settings, description and sample of one provider.
#[derive(Clone, Debug)]
pub struct Preset {
    pub name: &'static str,
    /// The data file.
    pub text: &'static str,
    pub about: ProviderInfo,
    pub settings: SourceSettings,
    pub sample: SampleTemplate,
}

/// What a user should know before relying on a provider.
#[derive(Clone, Debug, Deserialize, serde::Serialize)]
#[serde(deny_unknown_fields)]
pub struct ProviderInfo {
    pub title: String,
    /// What to put in `secret`.
    pub secret: String,
    /// What the signature covers.
    pub covers: String,
    /// Whether the sender retries.
    pub retries: String,
    /// What the preset was tested against.
    pub tested: String,
    pub note: Option<String>,
}

impl Preset {
    pub fn list_names() -> impl Iterator<Item = &'static str> {
        PRESET_FILES.iter().map(|(name, _)| *name)
    }

    pub fn list_all() -> impl Iterator<Item = Preset> {
        PRESET_FILES.iter().map(|(name, text)| Preset::from_toml(name, text))
    }

    pub fn from_name(name: &str) -> Result<Preset, String> {
        let Some((name, text)) = PRESET_FILES.iter().find(|(known, _)| *known == name) else {
            let names = Preset::list_names().collect::<Vec<_>>().join(", ");
            return Err(format!("there is no provider `{name}`; choose one of {names}"));
        };
        Ok(Preset::from_toml(name, text))
    }

    /// False where only the provider has the private key.
    pub fn can_sign(&self) -> bool {
        let schemes = self.settings.signature.as_deref().unwrap_or_default();
        schemes.iter().any(|scheme| !scheme.algorithm.has_public_key())
    }

    /// A file that sets `provider` inherits from that preset.
    fn from_toml(name: &'static str, text: &'static str) -> Preset {
        let read = || -> Result<Preset, Box<dyn std::error::Error>> {
            let mut table: toml::Table = text.parse()?;
            let about = table.remove("about").ok_or("[about] is missing")?.try_into()?;
            let mut sample = table.remove("sample").map(toml::Value::try_into).transpose()?;
            let mut settings: SourceSettings = table.try_into()?;
            if let Some(base) = settings.provider.as_deref().map(Preset::from_name).transpose()? {
                settings = settings.merge_with_preset(base.settings);
                sample.get_or_insert(base.sample);
            }
            Ok(Preset { name, text, about, settings, sample: sample.unwrap_or_default() })
        };
        read().unwrap_or_else(|error| panic!("the built-in preset {name} is broken: {error}"))
    }
}
