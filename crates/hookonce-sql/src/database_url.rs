//! Parses a database URL far enough to redact its password and to read its TLS options.

use std::time::Duration;

use url::form_urlencoded;

/// The total timeout for DNS lookup, TCP and TLS handshakes, and authentication.
pub(crate) const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// A connection failure. It never contains the password.
#[derive(Debug, thiserror::Error)]
pub enum ConnectError {
    /// The URL is invalid, so a retry cannot succeed.
    #[error("the database URL is not valid: {0}")]
    Url(String),
    #[error("cannot connect to {server}: {cause}")]
    Unreachable { server: String, cause: String },
}

pub(crate) struct DatabaseUrl {
    scheme: String,
    user: String,
    password: Option<String>,
    /// Hosts, ports and database. PostgreSQL allows several hosts, which a URL parser rejects.
    location: String,
    options: Vec<String>,
}

impl DatabaseUrl {
    pub fn from_url(url: &str) -> Result<Self, ConnectError> {
        let invalid = |reason: &str| ConnectError::Url(reason.to_owned());
        let (scheme, rest) = (url.trim().split_once("://"))
            .filter(|(scheme, _)| scheme.chars().all(|letter| letter.is_ascii_alphabetic()))
            .ok_or_else(|| invalid("write it as scheme://user:password@host/database"))?;
        // Passwords are often not percent-encoded, so the credentials end at the last `@`.
        let (login, rest) = rest.rsplit_once('@').unwrap_or(("", rest));
        let (user, password) =
            login.split_once(':').map_or((login, None), |(user, password)| (user, Some(password)));
        let has_options = |text: &str| {
            text.split_once('?')
                .is_some_and(|(path, query)| path.contains('/') && query.contains('='))
        };
        if has_options(login) || user.contains('?') {
            return Err(invalid("write `@` in an option as %40, and `?` in a password as %3F"));
        }
        let (location, options) = rest.split_once('?').unwrap_or((rest, ""));
        Ok(Self {
            scheme: scheme.to_ascii_lowercase(),
            user: user.to_owned(),
            password: password.map(str::to_owned),
            location: location.to_owned(),
            options: options
                .split('&')
                .filter(|option| !option.is_empty())
                .map(str::to_owned)
                .collect(),
        })
    }

    /// Removes every option whose name is in `names`, and returns the value of the last.
    pub fn take_option(&mut self, names: &[&str]) -> Option<String> {
        let has_name = |option: &mut String| {
            option.split_once('=').is_some_and(|(name, _)| names.contains(&name))
        };
        let option = self.options.extract_if(.., has_name).last()?.replace('+', "%2B");
        form_urlencoded::parse(option.as_bytes()).next().map(|(_, value)| value.into_owned())
    }

    /// Returns the URL for a driver, with `scheme` and the remaining options.
    pub fn to_driver_url(&self, scheme: &str) -> String {
        let password = self
            .password
            .as_deref()
            .map(|text| format!(":{}", escape_credential(text)))
            .unwrap_or_default();
        let login = format!("{}{password}@", escape_credential(&self.user));
        let login = if login == "@" { "" } else { &login };
        let separator = if self.options.is_empty() { "" } else { "?" };
        format!("{scheme}://{login}{}{separator}{}", self.location, self.options.join("&"))
    }

    /// Returns the URL without the password and without the options, which can contain one.
    pub fn to_redacted_url(&self) -> String {
        let separator = if self.user.is_empty() { "" } else { "@" };
        format!("{}://{}{separator}{}", self.scheme, self.user, self.location)
    }
}

/// Returns the database name in `url`. It is empty if `url` relies on the server's default.
pub fn parse_database_name(url: &str) -> Option<String> {
    let mut address = DatabaseUrl::from_url(url).ok()?;
    let in_path = address.location.split_once('/').map_or("", |(_, name)| name).to_owned();
    Some(address.take_option(&["dbname"]).unwrap_or(in_path))
}

fn escape_credential(text: &str) -> String {
    text.replace('@', "%40").replace('/', "%2F").replace('?', "%3F").replace('#', "%23")
}

/// Formats `error` with its source chain, because the drivers' top-level messages lack detail.
pub(crate) fn format_error_chain(error: &dyn std::error::Error) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |cause| cause.source()) {
        let cause = cause.to_string();
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}

#[cfg(test)]
mod tests {
    #[test]
    fn database_name_excludes_password_and_host() {
        for (url, name) in [
            ("postgres://me:p@ss/w#rd?x@a:1,b:2/shop?sslmode=require", "shop"),
            ("postgres://me@host/other?dbname=shop", "shop"),
            ("mysql://me:secret@host:3306", ""),
        ] {
            assert_eq!(super::parse_database_name(url).unwrap(), name);
        }
    }
}
