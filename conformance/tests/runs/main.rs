//! The monitor around whole runs of a loop that is made of Burn's own parts.

mod faults;
mod ranks;
mod sound;
mod training;

#[global_allocator]
static ALLOCATOR: gradzoo_ops::allocator::Allocator = gradzoo_ops::allocator::Allocator;
