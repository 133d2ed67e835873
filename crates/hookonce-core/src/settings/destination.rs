//! A `[destinations.NAME]` table.

use schemars::JsonSchema;
use serde::Deserialize;

use super::document::{SettingsTable, resolve_relative_path};
use super::{Period, Rate, Secret, Secrets, SettingsError, ValidationError};
use crate::meta::MetaSettings;
use crate::source::standard_webhooks::Signer;

#[derive(Debug)]
pub struct Destination {
    pub name: String,
    pub policy: DeliveryPolicy,
    pub target: DestinationConfig,
}

/// The settings common to every destination type.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(rename = "Policy")]
pub struct DeliveryPolicy {
    /// The timeout of one attempt.
    pub timeout: Period,
    /// The delays between attempts. After the last one, a delivery is dead.
    pub retry: Vec<Period>,
    /// The maximum number of concurrent attempts.
    pub concurrency: usize,
    /// The rate limit on attempts for each node, such as "50/s". Default: no limit.
    pub rate: Option<Rate>,
    /// How long a delivery whose body calls `contact(key)` waits for a contact that is missing.
    pub contact_wait: Period,
    /// The destination's former name, whose deliveries it takes over.
    pub renamed_from: Option<String>,
}

const POLICY_KEYS: &[&str] =
    &["timeout", "retry", "concurrency", "rate", "contact_wait", "renamed_from"];

#[derive(Debug, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
#[schemars(rename = "Target")]
pub enum DestinationConfig {
    Http(HttpSettings),
    Sql(SqlSettings),
    Meta(MetaDestination),
    Pull,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct HttpSettings {
    pub url: Secret,
    /// `whsec_…`, or a list of them while rotating.
    #[serde(default)]
    pub secret: Secrets,
    #[serde(default)]
    pub sign: SigningMode,
    /// With `sign = "source"`, the URL that the handler expects to be signed. Default: `url`.
    pub signed_url: Option<String>,
    /// The statuses that count as delivered. Default: every 2xx.
    pub success: Option<Vec<u16>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "Sign")]
pub enum SigningMode {
    /// Standard Webhooks, with the destination's secret.
    #[default]
    Standard,
    /// The provider's request format and signature, with the source's secret.
    Source,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SqlSettings {
    /// `postgres://…`, `mysql://…` or `sqlite://PATH`.
    pub url: Secret,
}

#[derive(Debug, JsonSchema)]
pub struct MetaDestination {
    pub access_token: Secret,
    #[serde(flatten)]
    pub settings: MetaSettings,
}

#[derive(JsonSchema)]
#[schemars(rename = "Destination")]
#[expect(dead_code, reason = "it only describes the table")]
pub(super) struct DestinationSchema {
    #[serde(flatten)]
    policy: DeliveryPolicy,
    #[serde(flatten)]
    target: DestinationConfig,
}

impl Default for DeliveryPolicy {
    fn default() -> DeliveryPolicy {
        const HOUR: u64 = 3600;
        let retry =
            [5, 30, 300, 1800, 2 * HOUR, 5 * HOUR, 10 * HOUR, 14 * HOUR, 20 * HOUR, 24 * HOUR];
        DeliveryPolicy {
            timeout: Period::from_seconds(15),
            retry: retry.map(Period::from_seconds).into(),
            concurrency: 64,
            rate: None,
            contact_wait: Period::from_seconds(600),
            renamed_from: None,
        }
    }
}

impl Destination {
    pub(super) fn from_table(mut table: SettingsTable) -> Result<Destination, SettingsError> {
        #[derive(Deserialize)]
        #[serde(rename_all = "snake_case")]
        enum DestinationType {
            Http,
            Sql,
            Meta,
            Pull,
        }
        #[derive(Deserialize)]
        struct TypeField {
            r#type: DestinationType,
        }
        #[derive(Deserialize)]
        struct AccessTokenField {
            access_token: Secret,
        }
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct EmptyTable {}

        let common = table.split_off(POLICY_KEYS);
        let policy: DeliveryPolicy = common.deserialize_entries()?;
        policy.validate_settings().map_err(|error| common.locate_error(error))?;
        let mut target = match table.split_off(&["type"]).deserialize_entries::<TypeField>()?.r#type
        {
            DestinationType::Http => DestinationConfig::Http(table.deserialize_entries()?),
            DestinationType::Sql => DestinationConfig::Sql(table.deserialize_entries()?),
            DestinationType::Meta => {
                let AccessTokenField { access_token } =
                    table.split_off(&["access_token"]).deserialize_entries()?;
                DestinationConfig::Meta(MetaDestination {
                    access_token,
                    settings: table.deserialize_entries()?,
                })
            }
            DestinationType::Pull => {
                table.deserialize_entries::<EmptyTable>().map(|_| DestinationConfig::Pull)?
            }
        };
        if let DestinationConfig::Sql(SqlSettings { url }) = &mut target
            && let Some(path) = url.expose().strip_prefix("sqlite://")
        {
            *url = Secret::new(format!(
                "sqlite://{}",
                resolve_relative_path(table.file(), path).display()
            ));
        }
        target.validate_settings().map_err(|error| table.locate_error(error))?;
        Ok(Destination { name: table.name, policy, target })
    }

    /// Whether each effect commits together with a receipt that can be read back.
    pub fn has_receipts(&self) -> bool {
        matches!(self.target, DestinationConfig::Sql(_))
    }

    /// Whether it may process a duplicate of an id that it has already accepted.
    pub fn may_count_duplicates(&self) -> bool {
        matches!(self.target, DestinationConfig::Meta(_))
    }

    pub fn is_dry_run(&self) -> bool {
        matches!(&self.target, DestinationConfig::Meta(meta) if meta.settings.dry_run)
    }

    /// Whether a delivery is the provider's whole request rather than the event alone.
    pub fn signs_as_source(&self) -> bool {
        matches!(&self.target, DestinationConfig::Http(http) if http.sign == SigningMode::Source)
    }
}

impl DeliveryPolicy {
    fn validate_settings(&self) -> Result<(), ValidationError> {
        if self.timeout.0.is_zero() || self.timeout > Period::from_seconds(600) {
            return Err(ValidationError::new("timeout", "choose more than 0 and at most \"10m\""));
        }
        if !(1..=4096).contains(&self.concurrency) {
            return Err(ValidationError::new("concurrency", "choose between 1 and 4096"));
        }
        Ok(())
    }
}

impl DestinationConfig {
    pub fn get_type_name(&self) -> &'static str {
        match self {
            DestinationConfig::Http(_) => "http",
            DestinationConfig::Sql(_) => "sql",
            DestinationConfig::Meta(_) => "meta",
            DestinationConfig::Pull => "pull",
        }
    }

    fn validate_settings(&self) -> Result<(), ValidationError> {
        match self {
            DestinationConfig::Http(http) => http.validate_settings(),
            DestinationConfig::Sql(sql) => {
                check_url(&sql.url, &["postgres", "postgresql", "mysql", "mariadb", "sqlite"])
            }
            DestinationConfig::Meta(meta) => {
                let token = meta.access_token.expose().trim();
                if token.is_empty() || !token.bytes().all(|byte| byte.is_ascii_graphic()) {
                    let message =
                        "it is empty, or has a space or a letter that no token has; copy it again";
                    return Err(ValidationError::new("access_token", message));
                }
                meta.settings
                    .validate_settings()
                    .map_err(|(key, message)| ValidationError::new(key, message))
            }
            DestinationConfig::Pull => Ok(()),
        }
    }
}

impl HttpSettings {
    fn validate_settings(&self) -> Result<(), ValidationError> {
        check_url(&self.url, &["http", "https"])?;
        url::Url::parse(self.url.expose())
            .map_err(|error| ValidationError::new("url", error.to_string()))?;
        if self.success.as_ref().is_some_and(|codes| {
            codes.is_empty() || codes.iter().any(|code| !(200..600).contains(code))
        }) {
            return Err(ValidationError::new("success", "list HTTP statuses, such as [200, 409]"));
        }
        if self.signed_url.is_some() && self.sign != SigningMode::Source {
            return Err(ValidationError::new("signed_url", "only `sign = \"source\"` signs a URL"));
        }
        if self.sign == SigningMode::Source {
            return Ok(());
        }
        if self.secret.0.is_empty() {
            let message = "it is missing; make one with `echo whsec_$(openssl rand -base64 32)`, \
                       or set `sign = \"source\"`";
            return Err(ValidationError::new("secret", message));
        }
        Signer::new(&self.secret).map(drop).map_err(|cause| ValidationError::new("secret", cause))
    }
}

fn check_url(url: &Secret, schemes: &[&str]) -> Result<(), ValidationError> {
    match url.expose().split_once("://") {
        Some((scheme, _)) if schemes.contains(&scheme) => Ok(()),
        _ => Err(ValidationError::new(
            "url",
            format!("it must start with {}://", schemes.join("://, ")),
        )),
    }
}
