//! The one place where bytes become text.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::json::{MAX_RECORD_BYTES, record_too_large};
use crate::message::shown;
use crate::{Error, Result};

/// UTF-8 bytes with no byte-order mark. They aren't validated yet.
pub(crate) type Decoded = BufReader<Box<dyn Read + Send>>;

/// Reads a text file of up to 16 MiB: UTF-8, or UTF-16 with a byte-order mark.
pub fn read_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    open_decoded(path)?
        .take(MAX_RECORD_BYTES as u64 + 1)
        .read_to_end(&mut bytes)
        .map_err(|cause| Error::reading(path, cause))?;
    if bytes.len() > MAX_RECORD_BYTES {
        let limit = MAX_RECORD_BYTES >> 20;
        let message = format!("the file is over the limit of {limit} MiB; check the path");
        return Err(Error::input(message).at(shown(path)));
    }
    String::from_utf8(bytes).map_err(|error| {
        let valid = &error.as_bytes()[..error.utf8_error().valid_up_to()];
        let line = 1 + valid.iter().filter(|&&byte| byte == b'\n').count();
        not_utf8().at(place(path, line))
    })
}

pub(crate) fn open_decoded(path: &Path) -> Result<Decoded> {
    if path.is_dir() {
        return Err(Error::reading(path, io::ErrorKind::IsADirectory.into()));
    }
    let file = File::open(path).map_err(|cause| Error::reading(path, cause))?;
    Ok(decoded(file))
}

fn decoded(source: impl Read + Send + 'static) -> Decoded {
    let decoder = DecodeReaderBytesBuilder::new()
        // Passed through, invalid UTF-8 is an error later; decoded, it would become U+FFFD.
        .utf8_passthru(true)
        .strip_bom(true)
        .build(source);
    BufReader::new(Box::new(decoder))
}

pub(crate) fn not_utf8() -> Error {
    Error::input("not UTF-8 text; save the file as UTF-8, or unpack it if it is compressed")
}

/// A line of a file, as messages and editors name it.
pub(crate) fn place(path: &Path, line: usize) -> String {
    format!("{}:{line}", shown(path))
}

/// The lines of a file that aren't blank. It goes on after a bad line, and ends after a failed
/// read. Its errors have their place already.
pub(crate) struct Lines {
    path: PathBuf,
    reader: Decoded,
    number: usize,
    inside_long_line: bool,
    failed: bool,
}

impl Lines {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        Ok(Self::new(path, open_decoded(path)?))
    }

    pub(crate) fn stdin() -> Self {
        Self::new(Path::new("stdin"), decoded(io::stdin()))
    }

    pub(crate) fn new(path: &Path, reader: Decoded) -> Self {
        Self {
            path: path.to_owned(),
            reader,
            number: 0,
            inside_long_line: false,
            failed: false,
        }
    }

    /// The path and the number of the line last read.
    pub(crate) fn place(&self) -> String {
        place(&self.path, self.number)
    }

    /// The same with the file's name alone, which stays the same wherever the file is kept.
    pub(crate) fn default_id(&self) -> String {
        let name = self.path.file_name().unwrap_or_default();
        format!("{}:{}", name.to_string_lossy(), self.number)
    }

    fn read_line(&mut self) -> io::Result<Vec<u8>> {
        self.number += 1;
        // The rest of a long line is skipped only now, so that its error came at once.
        if self.inside_long_line {
            self.reader.skip_until(b'\n')?;
        }
        let mut bytes = Vec::new();
        let limit = MAX_RECORD_BYTES + "\r\n".len();
        let mut limited = self.reader.by_ref().take(limit as u64);
        limited.read_until(b'\n', &mut bytes)?;
        self.inside_long_line = bytes.len() == limit && !bytes.ends_with(b"\n");
        Ok(bytes)
    }
}

impl Iterator for Lines {
    type Item = Result<String>;

    fn next(&mut self) -> Option<Self::Item> {
        while !self.failed {
            let bytes = match self.read_line() {
                Ok(bytes) if bytes.is_empty() => break,
                Ok(bytes) => bytes,
                Err(cause) => {
                    self.failed = true;
                    return Some(Err(Error::reading(&self.path, cause)));
                }
            };
            if self.inside_long_line {
                return Some(Err(record_too_large().at(self.place())));
            }
            let Ok(line) = str::from_utf8(&bytes) else {
                return Some(Err(not_utf8().at(self.place())));
            };
            // Files joined with `cat` keep a byte-order mark where each one starts.
            let line = line.trim_start_matches('\u{feff}').trim_end();
            if !line.is_empty() {
                return Some(Ok(line.to_owned()));
            }
        }
        None
    }
}
