//! The console, its access control, and the read-only commands.

mod access;
mod browser;
mod queries;
