//! The audit, on weights that the tests write.

mod adapters;
mod files;
mod folders;
mod movement;
mod names;
mod reports;
mod unread;
