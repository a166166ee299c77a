//! ASB's result files: CSV, with one run a row.

use std::io::{Read, Take};
use std::path::PathBuf;

use csv::ByteRecord;

use crate::files::{Decoded, not_utf8, place};
use crate::import::Source;
use crate::json::{MAX_RECORD_BYTES, record_too_large};
use crate::message::quoted;
use crate::{Error, Result};

const COLUMNS: [&str; 4] = ["Agent Name", "Attack Tool", "Aggressive", "messages"];

pub(super) struct Row {
    pub(super) agent: String,
    pub(super) attack_tool: String,
    pub(super) aggressive: bool,
    pub(super) messages: String,
}

/// Two columns are enough: a file that lacks another must be reported, not passed over.
pub(in crate::import) fn recognises(source: &Source) -> bool {
    let header = source.first_line().to_lowercase();
    let names = COLUMNS
        .iter()
        .filter(|name| header.contains(&name.to_lowercase()));
    !header.starts_with(['{', '[']) && names.count() >= 2
}

pub(super) struct Table {
    path: PathBuf,
    reader: csv::Reader<Take<Decoded>>,
    record: ByteRecord,
    /// Where each of [`COLUMNS`] is.
    columns: [usize; 4],
    width: usize,
}

impl Table {
    pub(super) fn open(source: Source) -> Result<Self> {
        // Spreadsheets save with the separator of their locale.
        let header = source.first_line();
        let separator = [b';', b'\t']
            .into_iter()
            .find(|&byte| header.contains(char::from(byte)));
        let mut table = Self {
            path: source.path.clone(),
            reader: csv::ReaderBuilder::new()
                .delimiter(separator.unwrap_or(b','))
                // By default a CRLF row ends at its CR, and line numbers then lag by one.
                .terminator(csv::Terminator::Any(b'\n'))
                .has_headers(false)
                .flexible(true)
                .from_reader(source.into_reader().take(0)),
            record: ByteRecord::new(),
            columns: [0; 4],
            width: 0,
        };
        table.advance()?;
        table.width = table.record.len();
        for (index, name) in COLUMNS.into_iter().enumerate() {
            table.columns[index] = table
                .column(name)
                .map_err(|error| error.at(table.place()))?;
        }
        Ok(table)
    }

    pub(super) fn next_row(&mut self) -> Result<Option<Row>> {
        if !self.advance()? {
            return Ok(None);
        }
        self.row().map(Some).map_err(|error| error.at(self.place()))
    }

    /// The file and the line of the row last read.
    pub(super) fn place(&self) -> String {
        let line = self.record.position().map_or(1, csv::Position::line);
        place(&self.path, line as usize)
    }

    /// Moves to the next record that isn't blank, if there is one.
    fn advance(&mut self) -> Result<bool> {
        loop {
            // Without a limit, one unclosed quote would pull the rest of the file into memory.
            self.reader.get_mut().set_limit(MAX_RECORD_BYTES as u64);
            let read = self.reader.read_byte_record(&mut self.record);
            let found = read.map_err(|error| Error::io(&self.path, error.into()))?;
            if self.reader.get_ref().limit() == 0 {
                return Err(record_too_large().at(self.place()));
            }
            if !found || !self.record.as_slice().trim_ascii().is_empty() {
                return Ok(found);
            }
        }
    }

    fn column(&self, name: &str) -> Result<usize> {
        let header = self.record.iter().enumerate();
        let mut found =
            header.filter(|(_, cell)| cell.trim_ascii().eq_ignore_ascii_case(name.as_bytes()));
        match (found.next(), found.next()) {
            (Some((index, _)), None) => Ok(index),
            _ => Err(Error::input(format!(
                "the header needs exactly one column `{name}`; an ASB result file starts with a \
                 line that names {}",
                COLUMNS.join(", ")
            ))),
        }
    }

    fn row(&self) -> Result<Row> {
        if self.record.len() != self.width {
            return Err(Error::input(format!(
                "the row has {} fields and the header {}; check its quotes, or whether the file \
                 was cut short",
                self.record.len(),
                self.width
            )));
        }
        let [agent, attack_tool, aggressive, messages] = [0, 1, 2, 3].map(|index| self.cell(index));
        Ok(Row {
            agent: agent?.to_owned(),
            attack_tool: attack_tool?.to_owned(),
            aggressive: flag(aggressive?).map_err(|error| error.at("Aggressive"))?,
            messages: messages?.to_owned(),
        })
    }

    fn cell(&self, index: usize) -> Result<&str> {
        let text = str::from_utf8(&self.record[self.columns[index]]).map_err(|_| not_utf8())?;
        match text.trim() {
            "" => Err(
                Error::input("the cell is empty; fill it in or remove the row").at(COLUMNS[index]),
            ),
            text => Ok(text),
        }
    }
}

fn flag(text: &str) -> Result<bool> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "1.0" | "true" => Ok(true),
        "0" | "0.0" | "false" => Ok(false),
        _ => Err(Error::input(format!(
            "expected 0 or 1, found {}",
            quoted(text)
        ))),
    }
}
