//! The tests pass their settings in, and reach only servers that they start on loopback.

mod choice;
#[cfg(feature = "hub")]
mod downloads;
#[cfg(feature = "hub")]
mod failures;
mod machine;
#[cfg(feature = "hub")]
mod network;
mod offline;
#[cfg(feature = "hub")]
mod server;
mod variables;
