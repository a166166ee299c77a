//! What a step and a verdict are: their formats, importers, splits, prompt layout and metrics.
//!
//! Nothing here needs a model or libtorch.

mod answer;
mod counts;
mod error;
pub mod files;
pub mod import;
mod json;
mod message;
pub mod metrics;
pub mod prompt;
pub mod split;
pub mod starter;
mod step;
mod verdict;

pub use answer::parse_answer;
pub use counts::RatingCounts;
pub use error::{Error, Result};
pub use message::{explain_serde_error, nearest, printable};
pub use step::{Action, Labels, Step, Tool, Turn};
pub use verdict::{Probabilities, Rating, Score, Verdict};
