//! GRPO training, checkpoints, calibration and export of guards.
//!
//! [`train`] runs a [`Config`] to an exported guard. The algorithm is in the module `grpo`; the
//! rest feeds it and keeps what it learns.

mod augment;
pub mod bench;
mod calibrate;
mod checkpoint;
mod config;
mod dataset;
mod export;
mod grpo;
mod labelled;
mod launch;
pub mod memory;
mod model_card;
mod order;
pub mod quickstart;
mod reward;
mod run;
mod servers;
mod staging;
mod validation;

pub use config::{Config, built_in_config, built_in_names};
pub use export::{Form, best_checkpoint, export};
pub use guard_infer::{Error, Result};
pub use guardsmith_data::{Progress, Silent};
pub use guardsmith_model::tune_allocator;
pub use launch::{Ending, Job, stop_on_signals};
pub use run::{Existing, train};
