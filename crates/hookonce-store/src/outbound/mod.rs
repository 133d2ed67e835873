//! Calls to a provider's API, and the orders that they create.

pub mod calls;
pub mod open_orders;
pub mod unconfirmed_orders;
