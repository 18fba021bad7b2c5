//! The tests that need nothing but Rust, in one binary so that DataFusion is linked once.

#![allow(clippy::unwrap_used)]

mod ballista;
mod cluster;
mod features;
mod full_disk;
mod help;
mod ingest;
mod joins;
mod layout;
mod lifecycle;
mod model;
mod pipeline;
mod sandbox;
mod simulation;
mod slt;
mod spark;
mod upsert;
mod watched;
