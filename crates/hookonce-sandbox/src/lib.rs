//! Local mock servers for the payment gateway, LINE and Meta, and the endpoint drill.

pub mod drill;
pub mod line;
pub mod meta;
mod mock_server;
pub mod paygate;

pub use mock_server::WallClock;
