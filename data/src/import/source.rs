//! An open file whose start can be looked at before it is read.

use std::borrow::Cow;
use std::io::{BufRead, BufReader, Cursor, Read};
use std::path::{Path, PathBuf};

use crate::files::{Decoded, open_decoded};
use crate::json::MAX_RECORD_BYTES;
use crate::{Error, Result};

/// It opens the file just once, so a pipe imports like any file.
pub(super) struct Source {
    pub(super) path: PathBuf,
    /// Up to the end of the first line that isn't blank.
    head: Vec<u8>,
    rest: Decoded,
}

impl Source {
    pub(super) fn open(path: &Path) -> Result<Self> {
        let mut limited = open_decoded(path)?.take(MAX_RECORD_BYTES as u64);
        let mut head = Vec::new();
        loop {
            let start = head.len();
            let read = limited.read_until(b'\n', &mut head);
            let length = read.map_err(|cause| Error::reading(path, cause))?;
            if length == 0 || !head[start..].trim_ascii().is_empty() {
                break;
            }
        }
        Ok(Self {
            path: path.to_owned(),
            head,
            rest: limited.into_inner(),
        })
    }

    /// For detection only: invalid UTF-8 is for the format's reader to report.
    pub(super) fn first_line(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(self.head.trim_ascii())
    }

    pub(super) fn is_archive(&self) -> bool {
        const XZ_GZIP_ZIP_ZSTD: [&[u8]; 4] = [
            b"\xfd7zXZ\0",
            b"\x1f\x8b",
            b"PK\x03\x04",
            b"\x28\xb5\x2f\xfd",
        ];
        let is_tar = self.head.get(257..262) == Some(b"ustar") && self.head.contains(&0);
        is_tar
            || XZ_GZIP_ZIP_ZSTD
                .iter()
                .any(|magic| self.head.starts_with(magic))
    }

    /// The whole file, from its first byte.
    pub(super) fn into_reader(self) -> Decoded {
        BufReader::new(Box::new(Cursor::new(self.head).chain(self.rest)))
    }
}
