//! The audit, on weights that the tests write.

mod adapters;
mod base;
mod casts;
mod checkpoints;
mod files;
mod folders;
mod movement;
mod names;
mod pickles;
mod reports;
mod unread;
