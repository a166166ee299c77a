//! What a step and a verdict are: their formats, importers, splits, prompt layout and metrics.
//!
//! Nothing here needs a model or libtorch.

mod answer;
mod error;
pub mod files;
mod json;
mod message;
mod step;
mod verdict;

pub use answer::parse_answer;
pub use error::{Error, Result};
pub use message::{explain_serde_error, nearest, printable};
pub use step::{Action, Labels, Step, Tool, Turn};
pub use verdict::{Probabilities, Rating, Score, Verdict};
