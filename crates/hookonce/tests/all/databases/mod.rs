//! SQL effects, the PostgreSQL store, and the related commands.

mod cluster;
mod copy;
mod doctor;
mod effects;
mod import;
mod listen;
