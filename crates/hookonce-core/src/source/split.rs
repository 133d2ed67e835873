//! Finds a batch's events, and builds for each a copy of the request without the other events.

use std::borrow::Cow;
use std::ops::Range;

use bytes::Bytes;
use hookonce_expr::json::{Json, JsonKind, JsonRef, write_string};

use crate::setting_values::ValidationError;

/// Maximum number of events in a request. Above it, the whole request is quarantined.
pub const EVENTS_MAX: usize = 50_000;
/// Maximum total size of the per-event copies of the headers and the enclosing body. Above it, the
/// whole request is quarantined.
const COPIED_BYTES_MAX: usize = 64 << 20;

/// The paths to a batch's events, as a tree. Every array on a path is traversed. An element, or the
/// request, in which no path continues is itself an event, so that an unknown structure is not dropped.
#[derive(Debug, Default)]
pub struct Splitter {
    /// Absent where the source has no `split`.
    root: Option<PathNode>,
}

#[derive(Debug, Default)]
struct PathNode {
    children: Vec<(String, PathNode)>,
}

/// One event of a request.
pub struct SplitEvent<'a> {
    pub event: JsonRef<'a>,
    /// The request without the other events; absent if it has none.
    pub isolated_request: Option<(Bytes, Range<usize>)>,
}

impl Splitter {
    pub fn new(paths: &[String]) -> Result<Splitter, ValidationError> {
        let mut root = PathNode::default();
        for path in paths {
            let names = path.split('.').map(|name| name.trim().trim_end_matches("[]"));
            let names = names.enumerate().filter(|(i, name)| !(*i == 0 && *name == "request"));
            let mut node = &mut root;
            for (index, name) in names {
                let is_valid_name = name.chars().all(|c| c.is_alphanumeric() || "_-$@".contains(c));
                if name.is_empty() || !is_valid_name || (index == 0 && name == "event") {
                    let message = "write `split` as a path, such as \"request.events\", or as \
                               \"request\" where the body is itself the list";
                    return Err(ValidationError::new("split", message));
                }
                node = node.get_or_insert_child(name);
            }
        }
        Ok(Splitter { root: (!paths.is_empty()).then_some(root) })
    }

    /// The events, without copying anything.
    pub fn find_events<'a>(&self, request: &'a Json) -> Result<Vec<JsonRef<'a>>, String> {
        let mut events = Vec::new();
        self.visit_events(request.get_root(), &mut |event, _| {
            events.push(event);
            validate_event_count(events.len())
        })?;
        Ok(events)
    }

    pub fn split_request<'a>(
        &self,
        request: &'a Json,
        header_bytes: usize,
    ) -> Result<Vec<SplitEvent<'a>>, String> {
        let mut parts = Vec::new();
        let mut copied_bytes = 0;
        self.visit_events(request.get_root(), &mut |event, envelope| {
            let isolated_request = if envelope.filtered_layer_count == 0 {
                None
            } else {
                copied_bytes += header_bytes + envelope.count_bytes();
                if copied_bytes > COPIED_BYTES_MAX {
                    let limit = COPIED_BYTES_MAX >> 20;
                    return Err(format!("splitting it would copy more than {limit} MiB"));
                }
                Some(envelope.wrap_event(event.as_raw_text()))
            };
            parts.push(SplitEvent { event, isolated_request });
            validate_event_count(parts.len())
        })?;
        Ok(parts)
    }

    fn visit_events<'a>(
        &self,
        request: JsonRef<'a>,
        on_event: EventCallback<'_, 'a>,
    ) -> Result<(), String> {
        let mut visitor = EventVisitor { envelope: JsonEnvelope::default(), on_event };
        match &self.root {
            Some(node) => visitor.visit_element(request, node),
            None => (visitor.on_event)(request, &visitor.envelope),
        }
    }
}

fn validate_event_count(event_count: usize) -> Result<(), String> {
    if event_count > EVENTS_MAX {
        Err(format!("it holds more than {EVENTS_MAX} events"))
    } else {
        Ok(())
    }
}

impl PathNode {
    fn get_or_insert_child(&mut self, name: &str) -> &mut PathNode {
        let index =
            self.children.iter().position(|(known, _)| known == name).unwrap_or_else(|| {
                self.children.push((name.into(), PathNode::default()));
                self.children.len() - 1
            });
        &mut self.children[index].1
    }

    /// The child node for member `name`, if a path ends at or continues through `value`.
    fn find_matching_child(&self, name: &str, value: JsonRef) -> Option<&PathNode> {
        let (_, node) = self.children.iter().find(|(known, _)| known == name)?;
        let has_matching_member = || {
            value
                .iter_members()
                .any(|(name, value)| node.find_matching_child(&name, value).is_some())
        };
        (node.children.is_empty() || value.get_kind() == JsonKind::Array || has_matching_member())
            .then_some(node)
    }
}

/// The prefix and suffix of the value being visited, outermost layer first.
#[derive(Default)]
struct JsonEnvelope<'a> {
    layers: Vec<[Cow<'a, [u8]>; 2]>,
    /// The number of layers that omit other events.
    filtered_layer_count: usize,
}

impl JsonEnvelope<'_> {
    fn count_bytes(&self) -> usize {
        self.layers.iter().flatten().map(|side| side.len()).sum()
    }

    fn wrap_event(&self, event: &str) -> (Bytes, Range<usize>) {
        let mut body = Vec::with_capacity(self.count_bytes() + event.len());
        self.layers.iter().for_each(|[before, _]| body.extend_from_slice(before));
        let span = body.len()..body.len() + event.len();
        body.extend_from_slice(event.as_bytes());
        self.layers.iter().rev().for_each(|[_, after]| body.extend_from_slice(after));
        (body.into(), span)
    }
}

type EventCallback<'f, 'a> =
    &'f mut dyn FnMut(JsonRef<'a>, &JsonEnvelope<'a>) -> Result<(), String>;

struct EventVisitor<'f, 'a> {
    envelope: JsonEnvelope<'a>,
    on_event: EventCallback<'f, 'a>,
}

impl<'a> EventVisitor<'_, 'a> {
    fn visit_element(&mut self, value: JsonRef<'a>, node: &PathNode) -> Result<(), String> {
        if value.get_kind() != JsonKind::Array {
            return self.visit_members(value, node);
        }
        let is_only_child = value.iter_children().len() == 1;
        value.iter_children().try_for_each(|item| {
            let sides =
                if is_only_child { get_surrounding_bytes(value, item) } else { [&b"["[..], b"]"] };
            self.visit_in_layer(sides.map(Into::into), !is_only_child, |visitor| {
                visitor.visit_members(item, node)
            })
        })
    }

    fn visit_members(&mut self, value: JsonRef<'a>, node: &PathNode) -> Result<(), String> {
        if node.children.is_empty() {
            return (self.on_event)(value, &self.envelope);
        }
        let branches = value.iter_members().filter_map(|(name, member)| {
            node.find_matching_child(&name, member).map(|node| (name, member, node))
        });
        match &branches.collect::<smallvec::SmallVec<_, 2>>()[..] {
            [] => (self.on_event)(value, &self.envelope),
            [(_, member, child_node)] => {
                let sides = get_surrounding_bytes(value, *member).map(Into::into);
                self.visit_in_layer(sides, false, |visitor| {
                    visitor.visit_element(*member, child_node)
                })
            }
            branches => self.visit_in_layer(
                [serialize_other_members(value, node).into(), b"}".into()],
                true,
                |visitor| {
                    branches.iter().try_for_each(|(name, member, child_node)| {
                        let sides = [serialize_member_name(name).into(), b"".into()];
                        visitor.visit_in_layer(sides, false, |visitor| {
                            visitor.visit_element(*member, child_node)
                        })
                    })
                },
            ),
        }
    }

    fn visit_in_layer(
        &mut self,
        sides: [Cow<'a, [u8]>; 2],
        omits_other_events: bool,
        visit: impl FnOnce(&mut Self) -> Result<(), String>,
    ) -> Result<(), String> {
        self.envelope.layers.push(sides);
        self.envelope.filtered_layer_count += usize::from(omits_other_events);
        let result = visit(self);
        self.envelope.filtered_layer_count -= usize::from(omits_other_events);
        self.envelope.layers.pop();
        result
    }
}

fn get_surrounding_bytes<'a>(parent: JsonRef<'a>, child: JsonRef<'a>) -> [&'a [u8]; 2] {
    let text = parent.as_raw_text().as_bytes();
    let start = parent.span().start;
    [&text[..child.span().start - start], &text[child.span().end - start..]]
}

/// The opening of an object, with those of its members that hold no events.
fn serialize_other_members(object: JsonRef, node: &PathNode) -> Vec<u8> {
    let mut text = b"{".to_vec();
    for (name, value) in object.iter_members() {
        if node.find_matching_child(&name, value).is_none() {
            text.extend(
                [&serialize_member_name(&name), value.as_raw_text().as_bytes(), b","].concat(),
            );
        }
    }
    text
}

fn serialize_member_name(name: &str) -> Vec<u8> {
    let mut text = Vec::new();
    write_string(&mut text, name);
    text.push(b':');
    text
}
