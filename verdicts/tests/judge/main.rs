//! The judge and its reports, on tables of numbers.

mod audit;
mod declarations;
mod evidence;
mod live;
mod reports;
mod rules;
mod table;
mod uncertain;
