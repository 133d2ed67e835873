//! Changes of the expressions that stored keys were derived from.

use std::collections::BTreeMap;

use hookonce_expr::{EvalError, Expr, Var};

use super::records::{digest_key_inputs, find_previous_route, record_key_expressions};
use super::{SettingsChangeError, StoredState};
use crate::delivery::Seq;
use crate::event::{Event, POLLED_ID_PREFIX};
use crate::key::Key;
use crate::rules::{Contacts, HookVariable, RouteScope};
use crate::settings::{ExpressionRecord, Route, Settings, SettingsHistory, SourceWithRoutes};
use crate::version::Version;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum KeySetting {
    Id,
    Kind,
    Object,
    Version,
    Once,
    /// The source of a route whose keys depend on it.
    From,
    /// The filter that decides whose reversals a `balance` route sees.
    RouteKind,
}

/// Why a setting is examined.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Trigger {
    /// It differs from its record, so only the stored bodies can prove it equivalent.
    Edited,
    /// A setting that it may depend on differs. Only a contradiction makes it a change.
    InputEdited,
    /// The store has no record of it. Only a contradiction by the newest stored key makes it a change.
    Unrecorded,
}

/// The number of reproduced keys after which a [`Trigger::InputEdited`] setting counts as unchanged.
const INPUT_SAMPLE_COUNT: usize = 200;

/// One setting that may give other keys than those that are stored.
#[derive(Clone, Debug)]
pub struct KeyChange {
    /// The current name of the source whose events are the evidence.
    pub source: String,
    /// Absent for a setting of the source.
    pub(super) route: Option<String>,
    pub(super) setting: KeySetting,
    /// Identifies the change by its old and new values, so that accepting it accepts no other.
    pub token: String,
    /// Only events above this number are evidence.
    pub after_seq: Seq,
    trigger: Trigger,
    /// Balances may hold such keys without any event, as after an import.
    has_balances: bool,
    pub evidence: KeyEvidence,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum KeyEvidence {
    /// No stored body has such a key.
    #[default]
    Missing,
    /// Every event of the source is still stored, and none has such a key.
    NoStoredKeys,
    /// This many keys were reproduced, and none was contradicted.
    Reproduced(usize),
    /// Event `seq` now gives another key, or fails with `error`.
    Contradicted { seq: Seq, error: Option<String> },
}

/// The keys that were derived from one event when it was routed.
pub struct StoredKeys<'a> {
    pub seq: Seq,
    pub id: &'a str,
    pub kind: Option<&'a str>,
    pub object: Option<&'a str>,
    pub version: Option<&'a str>,
    pub received_ms: i64,
    /// Each with its route's name at the time.
    pub once_keys: &'a [(String, String)],
}

impl KeySetting {
    pub const SOURCE_SETTINGS: [KeySetting; 4] =
        [KeySetting::Id, KeySetting::Kind, KeySetting::Object, KeySetting::Version];

    pub fn name(self) -> &'static str {
        match self {
            KeySetting::Id => "id",
            KeySetting::Kind | KeySetting::RouteKind => "kind",
            KeySetting::Object => "object",
            KeySetting::Version => "version",
            KeySetting::Once => "once",
            KeySetting::From => "from",
        }
    }
}

/// Lists what differs from the history and matters to stored state. The evidence is still missing.
pub fn list_key_changes(settings: &Settings, state: &StoredState) -> Vec<KeyChange> {
    let mut changes = Vec::new();
    for source in settings.sources.values() {
        let source_changes = list_source_changes(source, state);
        let has_scope_state = |route: &&Route| state.scopes_with_state.contains(&route.scope);
        for route in source.routes.iter().filter(has_scope_state) {
            let history = state.history.as_ref();
            changes.extend(detect_once_change(settings, source, route, history, &source_changes));
            changes
                .extend(history.and_then(|it| detect_filter_change(settings, source, route, it)));
        }
        let has_history = state.sources_with_events.contains(source.get_stored_name())
            || source.routes.iter().any(|route| has_scope_state(&route));
        let is_relevant = |change: &KeyChange| match change.setting {
            KeySetting::Id => source.routes.iter().any(|route| !route.is_stateful()),
            _ => true,
        };
        changes.extend(source_changes.into_iter().filter(|it| has_history && is_relevant(it)));
    }
    changes
}

fn list_source_changes(source: &SourceWithRoutes, state: &StoredState) -> Vec<KeyChange> {
    let previous = state.history.as_ref().and_then(|it| it.sources.get(source.get_stored_name()));
    if state.history.is_some() && previous.is_none() {
        return Vec::new();
    }
    let expressions = record_key_expressions(source);
    let has_balances = source.routes.iter().any(|route| {
        route.settings.balance.is_some() && state.scopes_with_state.contains(&route.scope)
    });
    let no_expressions = BTreeMap::new();
    let old_expressions = previous.map_or(&no_expressions, |record| &record.key_expressions);
    let input_digest = digest_key_inputs(source);
    let detect_change = |setting: KeySetting| {
        let old = old_expressions.get(setting.name());
        let new = expressions.get(setting.name());
        let is_edited = match (old, new) {
            (Some(old), Some(new)) => !old.is_equivalent_to(new),
            (Some(_), None) => true,
            // A first `kind` changes the key of every object. A first `object` has no stored keys.
            (None, Some(_)) => {
                setting == KeySetting::Kind && old_expressions.contains_key("object")
            }
            (None, None) => false,
        };
        let trigger = match previous {
            // Builds before the first release derived other ids from some presets.
            None if setting == KeySetting::Id && new.is_none_or(|it| it.preset.is_some()) => {
                return None;
            }
            None => Trigger::Unrecorded,
            Some(_) if is_edited => Trigger::Edited,
            Some(record) if record.input_digest != input_digest => Trigger::InputEdited,
            Some(_) => return None,
        };
        let get_text = |record: Option<&ExpressionRecord>| {
            record.map(|it| it.canonical_text.clone()).unwrap_or_default()
        };
        Some(KeyChange {
            after_seq: previous.map_or(0, |record| record.rekeyed_at_seq),
            trigger,
            has_balances: setting != KeySetting::Id && has_balances,
            ..KeyChange::new(
                source,
                None,
                setting,
                &[&get_text(old), &get_text(new), &input_digest],
            )
        })
    };
    KeySetting::SOURCE_SETTINGS.into_iter().filter_map(detect_change).collect()
}

fn detect_filter_change(
    settings: &Settings,
    source: &SourceWithRoutes,
    route: &Route,
    history: &SettingsHistory,
) -> Option<KeyChange> {
    let (_, previous) = find_previous_route(history, settings, route)?;
    let uses_hook = route.settings.once.as_ref().is_some_and(|once| once.uses_variable(Var::Hook));
    if previous.source != source.get_stored_name() && (previous.is_balance || uses_hook) {
        let names = [&previous.source, source.get_stored_name()];
        return Some(KeyChange::new(source, Some(route), KeySetting::From, &names));
    }
    let kinds = [&previous.kind, &route.settings.kind].map(|it| it.as_deref().unwrap_or_default());
    (previous.is_balance && previous.kind != route.settings.kind)
        .then(|| KeyChange::new(source, Some(route), KeySetting::RouteKind, &kinds))
}

fn detect_once_change(
    settings: &Settings,
    source: &SourceWithRoutes,
    route: &Route,
    history: Option<&SettingsHistory>,
    source_changes: &[KeyChange],
) -> Option<KeyChange> {
    let once = route.settings.once.as_ref().map(Expr::to_canonical_text);
    let Some(history) = history else {
        let change = KeyChange::new(source, Some(route), KeySetting::Once, &["", &once?]);
        return Some(KeyChange { trigger: Trigger::Unrecorded, ..change });
    };
    let (_, previous) = find_previous_route(history, settings, route)?;
    let source_record = history.sources.get(source.get_stored_name());
    let input_digest = digest_key_inputs(source);
    // `hook` exposes the source's keys, so an edit of those edits this one too.
    let uses_hook = route.settings.once.as_ref().is_some_and(|once| once.uses_variable(Var::Hook));
    let edits = source_changes.iter().filter(|it| uses_hook && it.trigger == Trigger::Edited);
    let mut values: Vec<&str> = edits.map(|change| &*change.token).collect();
    let trigger = match source_record {
        _ if previous.once.is_none() && !previous.is_balance => return None,
        _ if previous.once != once || !values.is_empty() => Trigger::Edited,
        Some(record)
            if once.is_some()
                && (record.input_digest != input_digest || record.name != source.name()) =>
        {
            Trigger::InputEdited
        }
        _ => return None,
    };
    values.extend([&previous.once, &once].map(|text| text.as_deref().unwrap_or_default()));
    values.push(&input_digest);
    let change = KeyChange::new(source, Some(route), KeySetting::Once, &values);
    Some(KeyChange { after_seq: previous.rekeyed_at_seq, trigger, ..change })
}

/// Returns the effective changes, each of which must be in `accepted_changes`.
pub(super) fn select_accepted<'a>(
    settings: &Settings,
    changes: &'a [KeyChange],
) -> Result<Vec<&'a KeyChange>, SettingsChangeError> {
    let effective_changes: Vec<_> = changes.iter().filter(|change| change.is_effective()).collect();
    let is_accepted = |change: &KeyChange| settings.server.accepted_changes.contains(&change.token);
    let rejected: Vec<_> = effective_changes.iter().filter(|change| !is_accepted(change)).collect();
    if rejected.is_empty() {
        return Ok(effective_changes);
    }
    let descriptions: Vec<_> = rejected.iter().map(|change| change.describe_risk()).collect();
    Err(SettingsChangeError::KeysChanged {
        descriptions: descriptions.join(". "),
        tokens: effective_changes.iter().map(|change| change.token.clone()).collect(),
    })
}

impl KeyChange {
    fn new(
        source: &SourceWithRoutes,
        route: Option<&Route>,
        setting: KeySetting,
        values: &[&str],
    ) -> KeyChange {
        let table = match route {
            Some(route) => format!("routes.{}", route.name),
            None => format!("sources.{}", source.name()),
        };
        let digest = hex::encode(&Key::derive_id_suffix(values)[..4]);
        KeyChange {
            source: source.name().into(),
            route: route.map(|route| route.name.clone()),
            setting,
            token: format!("{table}.{}@{digest}", setting.name()),
            after_seq: 0,
            trigger: Trigger::Edited,
            has_balances: false,
            evidence: KeyEvidence::Missing,
        }
    }

    /// Whether its verdict needs every stored body, and not only the newest ones.
    pub fn needs_full_scan(&self) -> bool {
        self.trigger == Trigger::Edited
    }

    /// Whether more events could change the verdict.
    pub fn needs_evidence(&self) -> bool {
        match (&self.evidence, self.trigger) {
            _ if matches!(self.setting, KeySetting::From | KeySetting::RouteKind) => false,
            (KeyEvidence::Contradicted { .. }, _) => false,
            (KeyEvidence::Reproduced(_), Trigger::Unrecorded) => false,
            (KeyEvidence::Reproduced(count), Trigger::InputEdited) => *count < INPUT_SAMPLE_COUNT,
            _ => true,
        }
    }

    /// Compares `stored` with `event`, which the current settings derive from the same body.
    pub fn add_evidence(&mut self, settings: &Settings, stored: &StoredKeys, event: &Event) {
        if !self.needs_evidence() || stored.seq <= self.after_seq {
            return;
        }
        let mut error = event.quarantine_reason.clone();
        let is_reproduced = match self.setting {
            KeySetting::Id => {
                let is_assigned = stored.id.starts_with(POLLED_ID_PREFIX)
                    || stored.id.ends_with(&format!("#{}", stored.seq));
                (!is_assigned).then(|| event.id == stored.id)
            }
            KeySetting::Kind => stored.object.map(|_| event.kind.as_deref() == stored.kind),
            KeySetting::Object => stored.object.map(|it| event.object.as_deref() == Some(it)),
            KeySetting::Version => stored.version.and_then(Version::from_text).map(|version| {
                event.version.as_ref().is_some_and(|it| it.compare_to(&version).is_eq())
            }),
            KeySetting::Once => self.compare_once_key(settings, stored, event).map(|result| {
                error = result.as_ref().err().map(ToString::to_string);
                result == Ok(true)
            }),
            KeySetting::From | KeySetting::RouteKind => None,
        };
        self.evidence = match (is_reproduced, &self.evidence) {
            (None, _) => return,
            (Some(true), KeyEvidence::Reproduced(count)) => KeyEvidence::Reproduced(count + 1),
            (Some(true), _) => KeyEvidence::Reproduced(1),
            (Some(false), _) => KeyEvidence::Contradicted { seq: stored.seq, error },
        };
    }

    /// Call it once the body of every event that the source has ever stored was compared.
    pub fn mark_history_complete(&mut self) {
        if self.evidence == KeyEvidence::Missing && self.route.is_none() && !self.has_balances {
            self.evidence = KeyEvidence::NoStoredKeys;
        }
    }

    fn compare_once_key(
        &self,
        settings: &Settings,
        stored: &StoredKeys,
        event: &Event,
    ) -> Option<Result<bool, EvalError>> {
        let route = settings.find_route(self.route.as_ref()?)?;
        let is_same_route =
            |name: &str| settings.find_route(name).is_some_and(|it| it.name == route.name);
        let (_, stored_key) = stored.once_keys.iter().find(|(name, _)| is_same_route(name))?;
        let hook = HookVariable {
            source: &self.source,
            event,
            received_ms: stored.received_ms,
            stale: false,
        };
        let scope = RouteScope { hook, amount: None, contacts: &Contacts::default() };
        let key =
            route.settings.once.as_ref()?.evaluate_value(&scope).and_then(|value| value.to_key());
        Some(key.map(|key| key == *stored_key))
    }

    fn is_effective(&self) -> bool {
        match self.evidence {
            KeyEvidence::Missing => self.trigger == Trigger::Edited,
            KeyEvidence::NoStoredKeys | KeyEvidence::Reproduced(_) => false,
            KeyEvidence::Contradicted { .. } => true,
        }
    }

    pub(super) fn describe_risk(&self) -> String {
        let subject = match &self.route {
            Some(route) => format!("route `{route}`"),
            None => format!("source `{}`", self.source),
        };
        let finding = match &self.evidence {
            KeyEvidence::Contradicted { seq, error: Some(error) } => {
                format!("now fails on stored event {seq} ({error})")
            }
            KeyEvidence::Contradicted { seq, .. } => {
                format!("now gives another value for stored event {seq}")
            }
            _ if !self.needs_evidence() => "has changed".into(),
            _ => "has changed, and no stored body shows that it gives the same values".into(),
        };
        let consequence = match self.setting {
            KeySetting::Id => {
                "a resent event would count twice on routes without `once` or `balance`"
            }
            KeySetting::Kind | KeySetting::Object | KeySetting::From => {
                "each stored object would look new, so its balance could count twice, its reversal would take nothing back, and an old state would pass as fresh"
            }
            KeySetting::Version => {
                "stored versions would be dropped, so an old state that is resent would pass as fresh and could count twice"
            }
            KeySetting::RouteKind => {
                "the route would miss the reversals of objects that it has credited, or credit objects that were settled without it, which could count twice"
            }
            KeySetting::Once => {
                "each effect that was already made could count twice under its new key"
            }
        };
        format!("`{}` of {subject} {finding}: {consequence}", self.setting.name())
    }
}
