//! For each rule, numbers that break it and a near twin that does not. A module inside each file is one rule.

mod gradients;
mod runs;
mod slices;
mod tensors;
mod updates;
