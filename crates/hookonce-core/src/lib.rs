//! Hookonce's settings, presets, signatures and rules, without I/O.

#[macro_use]
mod named_enum;
mod setting_values;

pub mod delivery;
pub mod event;
pub mod host;
pub mod key;
pub mod meta;
pub mod paygate;
pub mod rules;
pub mod settings;
pub mod source;
pub mod sql_template;
mod token;
pub mod version;
