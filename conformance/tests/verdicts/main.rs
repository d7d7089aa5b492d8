//! Every rule of the checker, on a small network: a set-up that breaks it, and sound ones that must pass.

mod declarations;
mod diagnosis;
mod engines;
mod gate;
mod gradients;
mod monitor;
mod optional;
mod ranks;
mod reports;
mod sound;
mod toy;
mod updates;
