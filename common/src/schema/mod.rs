//! Table schemas: Delta's types, their Arrow forms, and the way from one shape of a value to another.

mod conform;
mod evolve;
mod shape;
mod types;

pub use conform::{Matching, conform, conform_with};
pub use shape::{Column, Role, Shape};
pub use types::{Field, Naming, Schema, Type, find};
