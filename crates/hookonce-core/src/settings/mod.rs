//! The parsed and validated settings file.

mod alerts;
mod destination;
mod division_warnings;
mod document;
mod history;
mod route;
mod server;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

pub use alerts::{ALERTS, AlertThresholds};
use arc_swap::ArcSwap;
use aws_lc_rs::digest::{SHA256, digest};
pub use destination::{
    DeliveryPolicy, Destination, DestinationConfig, HttpSettings, MetaDestination, SqlSettings,
};
pub use division_warnings::list_division_warnings;
use document::{Document, SettingsTable};
pub use document::{Environment, SettingsError};
pub use history::{
    ExpressionRecord, FormerNames, Generation, RouteRecord, SettingsHistory, SourceRecord,
};
pub use route::{Route, RouteSettings, Stale, Start};
pub use server::{RetentionSettings, ServerSettings, StoreLocation, TlsFiles};

pub use crate::setting_values::{Period, Rate, Secret, Secrets, ValidationError};
use crate::source::{Source, SourceSettings};

#[derive(Debug)]
pub struct Settings {
    pub server: ServerSettings,
    pub store: StoreLocation,
    pub sources: BTreeMap<String, Arc<SourceWithRoutes>>,
    pub destinations: BTreeMap<String, Arc<Destination>>,
    /// The source and route of alerts, if configured. It is not among `sources`, which have URLs.
    pub alerts: Option<Arc<SourceWithRoutes>>,
    pub thresholds: AlertThresholds,
    /// Whether any route calls `contact()`, so that a delivery may wait for a contact.
    pub uses_contacts: bool,
    /// A digest of each table's values, by names such as `routes.wallet` and `keep`.
    table_digests: BTreeMap<String, u64>,
    history: ArcSwap<SettingsHistory>,
}

/// A source with the routes that read it.
pub struct SourceWithRoutes {
    pub source: Source,
    pub routes: Vec<Route>,
    pub version_generation: Generation,
}

impl SourceWithRoutes {
    fn new(source: Source) -> SourceWithRoutes {
        SourceWithRoutes { source, routes: Vec::new(), version_generation: Generation::default() }
    }

    pub fn name(&self) -> &str {
        self.source.name()
    }

    /// The name under which this source's keys and versions are stored.
    pub fn get_stored_name(&self) -> &str {
        self.source.settings().renamed_from.as_deref().unwrap_or(self.name())
    }
}

impl std::fmt::Debug for SourceWithRoutes {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("Feed").field("source", &self.name()).field("routes", &self.routes).finish()
    }
}

impl Settings {
    /// Parses `text`, the contents of `file`. Relative paths are resolved against that file's directory.
    pub fn from_toml(
        text: &str,
        file: &Path,
        environment: &dyn Environment,
    ) -> Result<Settings, SettingsError> {
        let mut document = Document::from_toml(text, file, environment)?;
        let sources = document.take_section("sources")?;
        let destinations = document.take_section("destinations")?;
        let routes = document.take_section("routes")?;
        let alerts = document.take_table("alerts")?;
        let root_table = document.take_root_table();
        let mut table_digests = root_table.digest_each_key();
        let tables = sources.iter().chain(&destinations).chain(&routes).chain(&alerts);
        table_digests.extend(tables.map(SettingsTable::digest_table));
        let server_settings = ServerSettings::from_table(root_table)?;
        let store = StoreLocation::new(&server_settings.store, file);
        let mut settings = Settings {
            server: server_settings,
            store,
            sources: BTreeMap::new(),
            destinations: BTreeMap::new(),
            alerts: None,
            thresholds: AlertThresholds::default(),
            uses_contacts: false,
            table_digests,
            history: ArcSwap::default(),
        };

        for table in destinations {
            let destination = Destination::from_table(table)?;
            settings.destinations.insert(destination.name.clone(), Arc::new(destination));
        }
        if let Some(table) = alerts {
            let (source_with_routes, thresholds) =
                alerts::read_alert_settings(table, &settings.destinations)?;
            (settings.alerts, settings.thresholds) =
                (Some(Arc::new(source_with_routes)), thresholds);
        }
        let mut sources_by_name = BTreeMap::<String, SourceWithRoutes>::new();
        for table in sources {
            let source = Source::new(&table.name, table.deserialize_entries::<SourceSettings>()?);
            let source_with_routes =
                SourceWithRoutes::new(source.map_err(|error| table.locate_error(error))?);
            if let Some(conflicting_source) = sources_by_name
                .values()
                .find(|other| other.get_stored_name() == source_with_routes.get_stored_name())
            {
                let message = format!(
                    "its keys would mix with those of source `{}`; choose another name",
                    conflicting_source.name()
                );
                return Err(table.locate_error(ValidationError::new("renamed_from", message)));
            }
            sources_by_name.insert(table.name.clone(), source_with_routes);
        }
        for table in routes {
            let route = Route::new(
                &table.name,
                table.deserialize_entries()?,
                &sources_by_name,
                &settings.destinations,
            );
            let route = route.map_err(|error| table.locate_error(error))?;
            sources_by_name
                .entry(route.settings.from.clone())
                .and_modify(|source_with_routes| source_with_routes.routes.push(route));
        }
        if sources_by_name.is_empty() {
            return Err(document.create_error(
                0,
                "there is no source; add a `[sources.NAME]` table, or run `hookonce init`",
            ));
        }
        settings.sources = sources_by_name
            .into_iter()
            .map(|(name, source_with_routes)| (name, Arc::new(source_with_routes)))
            .collect();
        let uses_contacts = settings.iter_routes().any(Route::uses_contacts);
        Ok(Settings { uses_contacts, ..settings })
    }

    /// Finds a source by its current name, or by a former name in stored rows.
    pub fn find_source(&self, name: &str) -> Option<&Arc<SourceWithRoutes>> {
        let mut sources = self.sources.values().chain(&self.alerts);
        let find_renamed = || sources.find(|source| source.get_stored_name() == name);
        let find_in_history =
            || self.sources.get(self.get_history().former_names.sources.get(name)?);
        self.sources.get(name).or_else(find_renamed).or_else(find_in_history)
    }

    /// Finds a destination by its current name, or by a former name in stored rows.
    pub fn find_destination(&self, name: &str) -> Option<&Arc<Destination>> {
        let mut destinations = self.destinations.values();
        let find_renamed = || {
            destinations
                .find(|destination| destination.policy.renamed_from.as_deref() == Some(name))
        };
        let find_in_history =
            || self.destinations.get(self.get_history().former_names.destinations.get(name)?);
        self.destinations.get(name).or_else(find_renamed).or_else(find_in_history)
    }

    pub fn iter_routes(&self) -> impl Iterator<Item = &Route> {
        self.sources.values().flat_map(|source| &source.routes)
    }

    /// Finds a route by its current name, or by a former name in stored rows.
    pub fn find_route(&self, name: &str) -> Option<&Route> {
        let find_renamed = || {
            self.iter_routes().find(|route| route.settings.renamed_from.as_deref() == Some(name))
        };
        let mut routes =
            self.iter_routes().chain(self.alerts.iter().flat_map(|source| &source.routes));
        let find_in_history = || {
            let history = self.get_history();
            let current_name = history.former_names.routes.get(name)?;
            self.iter_routes().find(|route| route.name == *current_name)
        };
        routes.find(|route| route.name == name).or_else(find_renamed).or_else(find_in_history)
    }

    /// Every name that stored deliveries of `route` may carry.
    pub fn list_route_names(&self, route: &Route) -> Vec<String> {
        let history = self.get_history();
        let former_names = history.former_names.routes.keys();
        let mut names: Vec<_> = former_names.chain(&route.settings.renamed_from).cloned().collect();
        names.push(route.name.clone());
        names.retain(|name| self.find_route(name).is_some_and(|owner| owner.name == route.name));
        names.sort_unstable();
        names.dedup();
        names
    }

    pub fn iter_routes_to<'a>(&'a self, destination: &'a str) -> impl Iterator<Item = &'a Route> {
        let alert_routes = self.alerts.iter().flat_map(|source| &source.routes);
        self.iter_routes()
            .chain(alert_routes)
            .filter(move |route| route.destination.name == destination)
    }

    pub fn get_history(&self) -> Arc<SettingsHistory> {
        self.history.load_full()
    }

    /// Makes these settings resolve former names and generations as `history` records them.
    pub fn bind_history(&self, history: SettingsHistory) {
        for source in self.sources.values() {
            let record = history.sources.get(source.get_stored_name());
            source
                .version_generation
                .set_value(record.map_or(0, |record| record.version_generation));
        }
        for route in self.iter_routes() {
            route.generation.set_value(history.generations.get(&route.scope).copied().unwrap_or(0));
        }
        self.history.store(Arc::new(history));
    }

    /// One line for each table or top-level key that differs from `previous`.
    pub fn list_changes_since(&self, previous: &Settings) -> Vec<String> {
        let mut changes = Vec::new();
        for (name, digest) in &self.table_digests {
            match previous.table_digests.get(name) {
                None => changes.push(format!("added {name}")),
                Some(old_digest) if old_digest != digest => changes.push(format!("changed {name}")),
                Some(_) => {}
            }
        }
        let old_names = previous.table_digests.keys();
        let removed = old_names.filter(|name| !self.table_digests.contains_key(*name));
        changes.extend(removed.map(|name| format!("removed {name}")));
        changes
    }

    /// A digest of every setting that determines what is stored for an event. Nodes of a cluster must agree
    /// on it.
    pub fn compute_fingerprint(&self) -> String {
        let sources = self.sources.values().map(|source| {
            [source.name(), source.get_stored_name(), &source.source.compute_fingerprint()]
                .join("\n")
        });
        let text: Vec<_> =
            sources.chain(self.iter_routes().map(Route::compute_fingerprint)).collect();
        hex::encode(&digest(&SHA256, text.join("\n").as_bytes()).as_ref()[..16])
    }

    /// The JSON Schema of the file.
    pub fn generate_schema() -> schemars::Schema {
        /// Hookonce's settings.
        #[derive(schemars::JsonSchema)]
        #[schemars(title = "hookonce.toml", deny_unknown_fields)]
        #[expect(dead_code, reason = "it only describes the file")]
        #[schemars(rename = "File")]
        struct SettingsFileSchema {
            #[serde(flatten)]
            top: ServerSettings,
            sources: BTreeMap<String, SourceSettings>,
            destinations: Option<BTreeMap<String, destination::DestinationSchema>>,
            routes: Option<BTreeMap<String, RouteSettings>>,
            alerts: Option<alerts::AlertsSchema>,
        }
        schemars::schema_for!(SettingsFileSchema)
    }
}
