//! The list of formats.

use std::fmt;
use std::str::FromStr;

use super::{Sink, Source, asb, steps};
use crate::message::{listed, unknown_name};
use crate::{Error, Result};

/// A kind of file that can be imported.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// A result file (CSV) of Agent Security Bench.
    Asb,
    /// guardsmith's own steps, one a line.
    Steps,
}

impl Format {
    /// In the order that detection tries them. A step's text may quote a CSV header.
    const ALL: [Self; 2] = [Self::Steps, Self::Asb];

    fn name(self) -> &'static str {
        match self {
            Self::Asb => "asb",
            Self::Steps => "steps",
        }
    }

    fn recognises(self, source: &Source) -> bool {
        match self {
            Self::Asb => asb::recognises(source),
            Self::Steps => steps::recognises(source),
        }
    }

    pub(super) fn read(self, source: Source, sink: &mut Sink) -> Result<()> {
        match self {
            Self::Asb => asb::read(source, sink),
            Self::Steps => steps::read(source, sink),
        }
    }

    /// The format of a file, or why it has none.
    pub(super) fn detect(source: &Source) -> std::result::Result<Self, String> {
        if source.is_archive() {
            return Err("an archive; unpack it (`tar -xf`, `unzip`) and import its files".into());
        }
        if source.first_line().is_empty() {
            return Err("an empty file".into());
        }
        let found = Self::ALL
            .into_iter()
            .find(|format| format.recognises(source));
        found.ok_or_else(|| {
            let known = listed(&Self::ALL.map(Self::name));
            format!("in no known format ({known}); --format shows what its first record lacks")
        })
    }
}

impl FromStr for Format {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::ALL
            .into_iter()
            .find(|format| format.name().eq_ignore_ascii_case(name))
            .ok_or_else(|| unknown_name("format", name, &Self::ALL.map(Self::name)))
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}
