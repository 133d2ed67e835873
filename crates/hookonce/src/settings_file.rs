//! Reading the settings file and the admin token from this machine.

use std::io::Write;
use std::path::Path;

use anyhow::Context;
use hookonce_core::settings::{Environment, Secret, ServerSettings, Settings, StoreLocation};

struct SystemEnvironment;

impl Environment for SystemEnvironment {
    fn get_variable(&self, name: &str) -> Option<String> {
        std::env::var(name).ok()
    }

    fn read_file(&self, path: &Path) -> std::io::Result<String> {
        std::fs::read_to_string(path)
    }
}

pub fn load_settings(file: &Path) -> anyhow::Result<Settings> {
    Ok(Settings::from_toml(&read_settings_file(file)?, file, &SystemEnvironment)?)
}

/// Loads only the top-level `keys`, so environment variables used by other settings need not be set.
pub fn load_server_settings(file: &Path, keys: &[&str]) -> anyhow::Result<ServerSettings> {
    let text = read_settings_file(file)?;
    let parse = |text| ServerSettings::parse_selected_keys(keys, text, file, &SystemEnvironment);
    // A syntax error in a table must not keep `status` and `reload` from reporting it.
    let top_lines = text.split_inclusive('\n').take_while(|it| !it.trim_start().starts_with('['));
    let top_text = &text[..top_lines.map(str::len).sum()];
    Ok(parse(&text).or_else(|error| parse(top_text).map_err(|_| error))?)
}

pub fn load_store_location(file: &Path) -> anyhow::Result<StoreLocation> {
    Ok(StoreLocation::new(&load_server_settings(file, &["store"])?.store, file))
}

fn read_settings_file(file: &Path) -> anyhow::Result<String> {
    std::fs::read_to_string(file).map_err(|error| {
        let remedy = match error.kind() {
            std::io::ErrorKind::NotFound => {
                "; write one with `hookonce init`, or name yours with --config"
            }
            std::io::ErrorKind::InvalidData => "; save it as UTF-8",
            _ => "",
        };
        anyhow::anyhow!("cannot read {}: {error}{remedy}", file.display())
    })
}

pub fn read_token(path: &Path) -> anyhow::Result<Secret> {
    let text = std::fs::read_to_string(path)
        .with_context(|| format!("cannot read the admin token in {}", path.display()))?;
    anyhow::ensure!(
        !text.trim().is_empty(),
        "{} is empty; delete it, and a new token is made",
        path.display()
    );
    Ok(Secret::new(text.trim()))
}

/// Reads the token in `path`, generating it first if the file does not exist.
pub fn read_or_create_token(path: &Path) -> anyhow::Result<Secret> {
    if !path.exists() {
        // Rename a complete temporary file, so that neither a crash nor a second node can corrupt the token.
        let write = || {
            let mut temporary_file = tempfile::NamedTempFile::new_in(path.with_file_name("."))?;
            writeln!(temporary_file, "{}", generate_random_hex::<24>())?;
            temporary_file.as_file().sync_all()?;
            match temporary_file.persist_noclobber(path) {
                Err(failure) if !path.exists() => Err(failure.error),
                _ => Ok(()),
            }
        };
        write().with_context(|| {
            format!("cannot write {}; set `admin_token` instead", path.display())
        })?;
    }
    read_token(path)
}

/// Returns `BYTES` cryptographically secure random bytes as hex.
pub fn generate_random_hex<const BYTES: usize>() -> String {
    let mut bytes = [0; BYTES];
    aws_lc_rs::rand::fill(&mut bytes).expect("the system has randomness");
    hex::encode(bytes)
}
