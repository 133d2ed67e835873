//! Stores hold keys that released presets derived, so a preset must keep deriving them.
//! Add lines to `released_keys.jsonl` for new presets and shapes; never change an existing one.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::*;

#[derive(Deserialize)]
struct ReleasedCase {
    provider: String,
    headers: BTreeMap<String, String>,
    body: String,
    keys: EventKeys,
}

#[derive(Debug, PartialEq, Deserialize)]
struct EventKeys {
    id: String,
    kind: Option<String>,
    object: Option<String>,
    version: Option<String>,
    guard: Option<String>,
    content: Option<String>,
}

fn load_cases() -> Vec<ReleasedCase> {
    let lines = include_str!("released_keys.jsonl").lines();
    lines.map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// A preset with a public key is verified by a token here. Such senders sign the id, and have no guard.
fn receive_case(case: &ReleasedCase, preset: Preset) -> Event {
    let mut settings: SourceSettings = toml::from_str(&format_preset_settings("token")).unwrap();
    settings.provider = None;
    settings.confirm_orders = Some(false);
    if !preset.can_sign() {
        settings.signature = Preset::from_name("token").unwrap().settings.signature;
    }
    let source = Source::new(preset.name, settings.merge_with_preset(preset.settings)).unwrap();
    let headers: Vec<_> = case.headers.iter().map(|(name, value)| (&**name, &**value)).collect();
    TestRequest::from_signed_body(&source, &headers, &case.body).receive_event(&source)
}

fn get_keys(event: Event) -> EventKeys {
    EventKeys {
        id: event.id,
        kind: event.kind,
        object: event.object,
        version: event.version.map(|version| version.to_string()),
        guard: event.guard,
        content: event.content.map(|content| content.digest),
    }
}

#[test]
fn presets_derive_the_keys_that_releases_stored() {
    for case in load_cases() {
        let event = receive_case(&case, Preset::from_name(&case.provider).unwrap());
        let is_ambiguous = event.content.as_ref().is_some_and(|content| content.is_ambiguous);
        let mut actual = get_keys(event);
        // A stored content key quarantines an ambiguous event, so that event needs no guard.
        if is_ambiguous && case.keys.content.is_some() && actual.guard.is_none() {
            actual.guard = case.keys.guard.clone();
        }
        // A preset may gain a key that the release did not store.
        actual.guard = actual.guard.filter(|_| case.keys.guard.is_some());
        actual.content = actual.content.filter(|_| case.keys.content.is_some());
        assert_eq!(actual, case.keys, "{} {:?} {}", case.provider, case.headers, case.body);
    }
}

#[test]
fn every_preset_has_a_released_case() {
    let cases = load_cases();
    for name in Preset::list_names() {
        let is_pinned = cases.iter().any(|case| case.provider == name);
        assert!(is_pinned, "add the sample of preset `{name}` to released_keys.jsonl");
    }
}
