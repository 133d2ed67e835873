//! What a store records about the settings that it has run under. Its JSON form is stored.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU32, Ordering};

use serde::{Deserialize, Serialize};

use crate::delivery::Seq;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SettingsHistory {
    /// The fingerprint of the most recently applied settings.
    pub fingerprint: String,
    /// By stored name.
    pub sources: BTreeMap<String, SourceRecord>,
    /// By route name.
    pub routes: BTreeMap<String, RouteRecord>,
    /// By scope. A missing scope is at generation 0.
    pub generations: BTreeMap<String, u32>,
    pub former_names: FormerNames,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SourceRecord {
    pub name: String,
    /// By setting: `id`, `kind`, `object` and `version`, where the source has them.
    pub key_expressions: BTreeMap<String, ExpressionRecord>,
    /// A digest of the other settings that keys can depend on, such as `split`, `redact` and `type`.
    pub input_digest: String,
    /// Events up to this number may have been identified by other expressions.
    pub rekeyed_at_seq: Seq,
    /// Versions of an earlier generation are not comparable with the current generation's.
    pub version_generation: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ExpressionRecord {
    pub canonical_text: String,
    /// The preset that supplied it. A later release of that preset derives the same keys.
    pub preset: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RouteRecord {
    pub scope: String,
    /// The stored name of its source.
    pub source: String,
    pub destination: String,
    /// The canonical text of `once`.
    pub once: Option<String>,
    pub is_balance: bool,
    pub kind: Option<String>,
    /// Events up to this number may have had keys from another `once`.
    pub rekeyed_at_seq: Seq,
    /// Its deliveries since this time have receipts. Absent unless its destination is of type `sql`.
    pub receipts_since_ms: Option<i64>,
}

/// Maps each name that stored rows may still contain to the current name.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct FormerNames {
    pub sources: BTreeMap<String, String>,
    pub routes: BTreeMap<String, String>,
    pub destinations: BTreeMap<String, String>,
}

/// A count of resets, which the store's history supplies after the settings are parsed.
#[derive(Debug, Default)]
pub struct Generation(AtomicU32);

impl Generation {
    pub fn get_value(&self) -> u32 {
        self.0.load(Ordering::Relaxed)
    }

    pub(super) fn set_value(&self, generation: u32) {
        self.0.store(generation, Ordering::Relaxed);
    }
}

impl ExpressionRecord {
    pub fn is_equivalent_to(&self, other: &ExpressionRecord) -> bool {
        self.canonical_text == other.canonical_text
            || (self.preset.is_some() && self.preset == other.preset)
    }
}
