//! The binary as users run it, on tiny models.

mod adapters;
mod again;
mod bad_input;
mod budget;
mod catalogue;
mod checks;
mod collect;
mod cuda;
mod eval;
mod faults;
mod fetch;
mod flow;
mod hard_cases;
mod hook;
mod import;
mod installed;
mod judges;
mod memory;
mod pipeline;
mod ranks;
mod recipes;
mod resume;
mod review;
mod runs;
mod serve;
mod servers;
mod slurm;
mod speed;
#[path = "../../../testdata/stand_in.rs"]
mod stand_in;
mod stored;
#[path = "../../../testdata/support.rs"]
mod support;
mod windows;
mod workspace;
