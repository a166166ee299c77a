//! Standard output and standard error, written without a panic when either is closed.

use std::fmt::Display;
use std::io::{ErrorKind, Write, stderr, stdout};
use std::path::Path;

use guard_infer::{Result, json};
use guardsmith_data::{Error, printable};
use serde::Serialize;

/// Prints a result. If its reader has gone, as `head` does, the command ends quietly.
pub(crate) fn print(result: impl Display) -> Result<()> {
    match writeln!(stdout(), "{result}") {
        Err(cause) if cause.kind() == ErrorKind::BrokenPipe => std::process::exit(0),
        outcome => Ok(outcome.map_err(|cause| Error::io(Path::new("standard output"), cause))?),
    }
}

pub(crate) fn print_either(result: &(impl Display + Serialize), as_json: bool) -> Result<()> {
    if as_json {
        print(format_args!("{:#}", json!(result)))
    } else {
        print(result)
    }
}

/// Writes one line of news. It may quote a user's file, so control characters are escaped.
pub(crate) fn report(message: &str) {
    // In one write, so that the lines of several ranks don't mix.
    let _ = stderr().write_all(format!("{}\n", printable(message)).as_bytes());
}
