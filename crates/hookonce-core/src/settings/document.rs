//! Parses a settings file's TOML, substitutes variables and secret files, and adds line numbers to errors.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::ValidationError;

/// Supplies the environment variables and files that a settings file can refer to.
pub trait Environment {
    fn get_variable(&self, name: &str) -> Option<String>;
    fn read_file(&self, path: &Path) -> std::io::Result<String>;
}

/// An empty environment.
impl Environment for () {
    fn get_variable(&self, _: &str) -> Option<String> {
        None
    }

    fn read_file(&self, _: &Path) -> std::io::Result<String> {
        Err(std::io::ErrorKind::NotFound.into())
    }
}

/// The line itself is not quoted, since it may hold a secret.
#[derive(Debug, thiserror::Error)]
#[error("{}:{line}: {message}", file.display())]
pub struct SettingsError {
    pub file: PathBuf,
    pub line: usize,
    pub message: String,
}

#[derive(Clone, Copy)]
struct Origin<'a> {
    text: &'a str,
    file: &'a Path,
    environment: &'a dyn Environment,
}

pub struct Document<'a> {
    origin: Origin<'a>,
    root: DeTable<'a>,
}

/// The file's top-level keys, or one source, destination or route.
pub struct SettingsTable<'a> {
    origin: Origin<'a>,
    pub name: String,
    /// Such as `routes.wallet: `, for messages.
    label: String,
    entries: Spanned<DeTable<'a>>,
}

impl Origin<'_> {
    fn create_error(&self, offset: usize, message: impl Into<String>) -> SettingsError {
        let before = &self.text.as_bytes()[..offset.min(self.text.len())];
        let line = 1 + memchr::memchr_iter(b'\n', before).count();
        SettingsError { file: self.file.into(), line, message: message.into() }
    }
}

impl<'a> Document<'a> {
    pub fn from_toml(
        text: &'a str,
        file: &'a Path,
        environment: &'a dyn Environment,
    ) -> Result<Self, SettingsError> {
        let origin = Origin { text, file, environment };
        let root = DeTable::parse(text).map_err(|error| {
            let start = error.span().map_or(0, |span| span.start);
            let line =
                text.lines().nth(origin.create_error(start, "").line - 1).unwrap_or_default();
            let hint = if line.contains(['“', '”', '‘', '’']) {
                "; replace the curly quotes with plain ones"
            } else {
                ""
            };
            origin.create_error(start, format!("this is not valid TOML: {}{hint}", error.message()))
        })?;
        Ok(Document { origin, root: root.into_inner() })
    }

    pub fn create_error(&self, offset: usize, message: &str) -> SettingsError {
        self.origin.create_error(offset, message)
    }

    /// Removes `[section.*]` and returns its tables in the file's order.
    pub fn take_section(&mut self, section: &str) -> Result<Vec<SettingsTable<'a>>, SettingsError> {
        let Some(value) = self.root.remove(section) else { return Ok(Vec::new()) };
        let create_type_error = |offset: usize| {
            self.origin
                .create_error(offset, format!("write each one as a table: `[{section}.NAME]`"))
        };
        let offset = value.span().start;
        let DeValue::Table(named_tables) = value.into_inner() else {
            return Err(create_type_error(offset));
        };
        let mut tables = Vec::new();
        for (name, value) in named_tables {
            let span = name.span();
            let name = name.into_inner().into_owned();
            let DeValue::Table(entries) = value.into_inner() else {
                return Err(create_type_error(span.start));
            };
            let table = SettingsTable {
                origin: self.origin,
                label: format!("{section}.{name}: "),
                name,
                entries: Spanned::new(span, entries),
            };
            check_name(&table.name)
                .map_err(|message| table.locate_error(ValidationError::new("", message)))?;
            tables.push(table);
        }
        tables.sort_by_key(|table| table.entries.span().start);
        Ok(tables)
    }

    /// Removes `[name]`.
    pub fn take_table(&mut self, name: &str) -> Result<Option<SettingsTable<'a>>, SettingsError> {
        let Some(value) = self.root.remove(name) else { return Ok(None) };
        let origin = self.origin;
        let span = value.span();
        let DeValue::Table(entries) = value.into_inner() else {
            return Err(origin.create_error(span.start, format!("write it as a table: `[{name}]`")));
        };
        let label = format!("{name}: ");
        let entries = Spanned::new(span, entries);
        Ok(Some(SettingsTable { origin, name: name.into(), label, entries }))
    }

    pub fn take_root_table(&mut self) -> SettingsTable<'a> {
        let entries = Spanned::new(0..0, std::mem::take(&mut self.root));
        SettingsTable { origin: self.origin, name: String::new(), label: String::new(), entries }
    }
}

/// Names appear in URLs, headers and metric labels.
pub fn check_name(name: &str) -> Result<(), String> {
    let has_valid_characters =
        name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
    if has_valid_characters && (1..=64).contains(&name.len()) {
        return Ok(());
    }
    Err("a name is 1 to 64 of a-z, A-Z, 0-9, `-` and `_`".into())
}

impl<'a> SettingsTable<'a> {
    pub fn deserialize_entries<T: DeserializeOwned>(&self) -> Result<T, SettingsError> {
        let mut entries = self.entries.clone();
        for (key, value) in entries.get_mut().iter_mut() {
            self.resolve_references(key.get_ref(), value)?;
        }
        T::deserialize(toml::de::Deserializer::from(entries)).map_err(|error| {
            let start = error.span().map_or(self.entries.span().start, |span| span.start);
            let key =
                self.entries.get_ref().iter().find(|(_, value)| value.span().contains(&start));
            let key = key.map(|(key, _)| format!("`{}`: ", key.get_ref())).unwrap_or_default();
            self.origin.create_error(start, format!("{}{key}{}", self.label, error.message()))
        })
    }

    /// Moves these keys into a table of their own, so that two types can each read a part.
    pub fn split_off(&mut self, keys: &[&str]) -> SettingsTable<'a> {
        let moved =
            keys.iter().filter_map(|key| self.entries.get_mut().remove_entry(*key)).collect();
        let entries = Spanned::new(self.entries.span(), moved);
        SettingsTable {
            origin: self.origin,
            name: self.name.clone(),
            label: self.label.clone(),
            entries,
        }
    }

    pub fn locate_error(&self, error: ValidationError) -> SettingsError {
        let ValidationError { key, message } = error;
        let first = key.split('.').next().unwrap_or_default();
        let span = self.entries.get_ref().get(first).map_or(self.entries.span(), Spanned::span);
        let key = if key.is_empty() { key } else { format!("`{key}`: ") };
        self.origin.create_error(span.start, format!("{}{key}{message}", self.label))
    }

    /// The table's full name, such as `routes.wallet`, with a digest of its values.
    pub fn digest_table(&self) -> (String, u64) {
        let mut hasher = DefaultHasher::new();
        self.digest_each_key().hash(&mut hasher);
        (self.label.trim_end_matches(": ").into(), hasher.finish())
    }

    /// A table that cannot be deserialized has no digests;
    /// [`deserialize_entries`](Self::deserialize_entries) reports the error.
    pub fn digest_each_key(&self) -> BTreeMap<String, u64> {
        let digest = |(key, value): (String, toml::Value)| {
            let mut hasher = DefaultHasher::new();
            value.to_string().hash(&mut hasher);
            (key, hasher.finish())
        };
        self.deserialize_entries::<toml::Table>()
            .unwrap_or_default()
            .into_iter()
            .map(digest)
            .collect()
    }

    pub fn file(&self) -> &Path {
        self.origin.file
    }

    fn resolve_references(
        &self,
        key: &str,
        value: &mut Spanned<DeValue<'a>>,
    ) -> Result<(), SettingsError> {
        let start = value.span().start;
        match value.get_mut() {
            DeValue::String(text) => {
                let resolved = self
                    .expand_variables(text)
                    .and_then(|text| self.resolve_file_reference(key, text));
                *text = resolved
                    .map_err(|cause| {
                        self.origin.create_error(start, format!("{}`{key}`: {cause}", self.label))
                    })?
                    .into();
                Ok(())
            }
            DeValue::Array(items) => {
                items.iter_mut().try_for_each(|item| self.resolve_references(key, item))
            }
            DeValue::Table(table) => table
                .iter_mut()
                .try_for_each(|(key, value)| self.resolve_references(key.get_ref(), value)),
            _ => Ok(()),
        }
    }

    /// Replaces each `${NAME}`. `$${` is a literal `${`.
    fn expand_variables(&self, mut text: &str) -> Result<String, String> {
        let mut out = String::new();
        while let Some((before, after)) = text.split_once("${") {
            if let Some(before) = before.strip_suffix('$') {
                out.extend([before, "${"]);
                text = after;
                continue;
            }
            let (name, rest) = after
                .split_once('}')
                .ok_or("`${` has no closing `}`; write `$${` for a plain one")?;
            let value =
                self.origin.environment.get_variable(name).filter(|value| !value.is_empty());
            let value = value.ok_or_else(|| {
                format!(
                    "the environment variable {name} is not set; set it, or write the value here"
                )
            })?;
            out.extend([before, value.trim_end_matches(['\r', '\n'])]);
            text = rest;
        }
        Ok(out + text)
    }

    fn resolve_file_reference(&self, key: &str, text: String) -> Result<String, String> {
        let is_secret =
            ["secret", "token", "key", "url", "store"].iter().any(|word| key.contains(word));
        let Some(path) = text.strip_prefix("file:").filter(|_| is_secret) else { return Ok(text) };
        let path = resolve_relative_path(self.origin.file, path);
        let content = self
            .origin
            .environment
            .read_file(&path)
            .map_err(|error| format!("cannot read {}: {error}", path.display()))?;
        Ok(content.trim_start_matches('\u{feff}').trim().into())
    }
}

/// Resolves `path` relative to the directory of `file`.
pub fn resolve_relative_path(file: &Path, path: &str) -> PathBuf {
    file.parent().unwrap_or(Path::new("")).join(path)
}
