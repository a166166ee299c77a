//! The binary as users run it, on tiny models.

mod bad_input;
mod pipeline;
mod resume;
#[path = "../../../testdata/support.rs"]
mod support;
mod workspace;
