//! The keys of the rules' persistent state, and the delivery ids derived from them. Every byte is part
//! of the store format: after a change, duplicates of stored events would not be detected.

use aws_lc_rs::digest::{Context, SHA256};

use crate::event::Order;

/// A truncated SHA-256 digest, so that the key size is independent of the length of the sender's ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key(pub [u8; 16]);

impl Key {
    /// How many leading bytes the keys of one object id share, whatever their kind.
    pub const OBJECT_PREFIX_BYTES: usize = 12;

    pub fn from_event(source: &str, id: &str) -> Key {
        Key::from_parts(&["event", source, id])
    }

    pub fn from_guard(source: &str, guard: &str) -> Key {
        Key::from_parts(&["guard", source, guard])
    }

    pub fn from_content(source: &str, digest: &str) -> Key {
        Key::from_parts(&["content", source, digest])
    }

    /// `kind` determines only the key's suffix, so that an object can be found by `id` alone.
    pub fn from_object(source: &str, kind: Option<&str>, id: &str) -> Key {
        Key::from_parts(&["object", source, id])
            .with_kind(Key::from_parts(&[kind.unwrap_or_default()]).get_kind_suffix())
    }

    /// The suffix of an object's key, which is derived from its kind.
    pub fn get_kind_suffix(self) -> [u8; 4] {
        *self.0.last_chunk().expect("a key is longer")
    }

    pub fn with_kind(mut self, kind: [u8; 4]) -> Key {
        self.0[Key::OBJECT_PREFIX_BYTES..].copy_from_slice(&kind);
        self
    }

    /// The lowest key that an object with this source and id can have.
    pub fn with_lowest_kind(self) -> Key {
        self.with_kind([0; 4])
    }

    pub fn from_once(scope: &str, value: &str) -> Key {
        Key::from_parts(&["once", scope, value])
    }

    pub fn from_order(source: &str, order: &Order) -> Key {
        Key::from_parts(&["order", source, &order.kind, &order.id])
    }

    /// An outbound call, by the caller's idempotency key or the derived one.
    pub fn from_call(source: &str, name: &str) -> Key {
        Key::from_parts(&["call", source, name])
    }

    /// A `merchant_reference`, among the calls to one path.
    pub fn from_reference(source: &str, path: &str, reference: &str) -> Key {
        Key::from_parts(&["reference", source, path, reference])
    }

    pub fn from_subject(source: &str, id: &str) -> Key {
        Key::from_parts(&["subject", source, id])
    }

    /// The record that a scope's balances were restored without receipts to verify them.
    pub fn from_restored_scope(scope: &str) -> Key {
        Key::from_parts(&["restored", scope])
    }

    pub fn from_contact(key: &str) -> Key {
        Key::from_parts(&["contact", key])
    }

    pub fn from_slice(bytes: &[u8]) -> Option<Key> {
        bytes.try_into().ok().map(Key)
    }

    /// A delivery id starts with the key of its event, `once` value or object. That key's entry leads
    /// to the delivery, so ids need no separate index.
    pub fn derive_delivery_id(self, parts: &[&str]) -> String {
        let mut id = *b"dlv_000000000000000000000000000000000000000000000000";
        hex::encode_to_slice(self.0, &mut id[4..36]).expect("the lengths match");
        hex::encode_to_slice(Key::derive_id_suffix(parts), &mut id[36..])
            .expect("the lengths match");
        String::from_utf8_lossy(&id).into_owned()
    }

    /// The part of a delivery's id that follows its key.
    pub fn derive_id_suffix(parts: &[&str]) -> [u8; 8] {
        *Key::from_parts(parts).0.first_chunk().expect("a key is longer")
    }

    pub fn parse_id_suffix(id: &str) -> Option<[u8; 8]> {
        hex::decode(id.get(36..)?).ok()?.try_into().ok()
    }

    pub fn from_delivery_id(id: &str) -> Option<Key> {
        Key::from_slice(&hex::decode(id.strip_prefix("dlv_")?.get(..32)?).ok()?)
    }

    fn from_parts(parts: &[&str]) -> Key {
        let mut context = Context::new(&SHA256);
        for part in parts {
            context.update(&(part.len() as u32).to_be_bytes());
            context.update(part.as_bytes());
        }
        Key::from_slice(&context.finish().as_ref()[..16]).expect("the lengths match")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn derived_ids_never_change() {
        let key = Key::from_once("order", "1042");
        assert_eq!(
            key.derive_delivery_id(&["order"]),
            "dlv_19ac5cdf299784c3c1c306563971f3894ce7f2325e80b829"
        );
        assert_eq!(Key::from_delivery_id(&key.derive_delivery_id(&["order"])), Some(key));
        assert_ne!(Key::from_event("ab", "c"), Key::from_event("a", "bc"));
    }
}
