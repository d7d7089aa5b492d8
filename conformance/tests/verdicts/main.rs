//! Every rule of the checker, on a small network: a set-up that breaks it, and sound ones that must pass.

mod averages;
mod declarations;
mod designs;
mod diagnosis;
mod engines;
mod gate;
mod gradients;
mod hidden;
mod looping;
mod model_checks;
mod monitor;
mod own_step;
mod parts;
mod ranks;
mod reports;
mod sharing;
mod sound;
mod toy;
mod updates;
