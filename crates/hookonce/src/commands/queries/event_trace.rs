//! Prints an event trace: the event on one line, then each route's result.

use hookonce_admin::api::event_trace::EventTrace;
use hookonce_admin::api::events::EventView;

use crate::output::{escape_control_characters, print_line};

pub fn print_event_trace(trace: &EventTrace) {
    print_line!("{}", format_event_line(&trace.event));
    print_routes(trace);
}

pub fn format_event_line(event: &EventView) -> String {
    let version = event.version.as_ref().map(|version| format!("version {version}"));
    let duplicates = (event.repeats > 0).then(|| format!("repeats: {}", event.repeats));
    let mut parts = vec![&*event.source, &event.id];
    parts
        .extend([&event.r#type, &event.object, &version].into_iter().flatten().map(String::as_str));
    parts.push(event.state.name());
    parts.extend([&event.reason, &duplicates].into_iter().flatten().map(String::as_str));
    escape_control_characters(&format!(
        "{}  event {}  {}",
        event.received_at,
        event.seq,
        parts.join("  ")
    ))
}

pub fn print_routes(trace: &EventTrace) {
    for delivery in &trace.deliveries {
        let delta = delivery.delta.map(|delta| format!(" of {delta:+}")).unwrap_or_default();
        let reason =
            delivery.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
        let route = &delivery.route;
        let destination = &delivery.destination;
        let state = delivery.state.name();
        let is_uncertain = delivery.unknown_outcomes > 0 && delivery.state.is_outstanding();
        let outcome_suffix = if is_uncertain { " after an unknown outcome" } else { "" };
        print_line!(
            "    {route} → {destination}: delivery {}{delta} is {state}{outcome_suffix}{}",
            delivery.seq,
            escape_control_characters(&reason)
        );
    }
    for skipped in &trace.silent_routes {
        print_line!(
            "    {} did not fire: {}",
            skipped.route,
            escape_control_characters(&skipped.why)
        );
    }
}
