//! One rule's charges in a temporary file, so that they can be run many times in little memory.

use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter, Read, Seek, Write};

use anyhow::{Context, Result};

const FAILURE: &str = "cannot use a temporary file for --suggest; TMPDIR says where it goes";
const RECORD_BYTES: usize = 32;
const REFUNDED: u64 = u64::MAX;

#[derive(Clone, Copy)]
pub(super) struct SpooledCharge {
    pub(super) time: u64,
    pub(super) client: usize,
    pub(super) cost: u64,
    /// The cost once the response was known. `None` if it was refunded.
    pub(super) kept: Option<u64>,
}

#[derive(Default)]
pub(super) struct Spool {
    file: Option<BufWriter<File>>,
    /// The most tokens that each client's charges can hold at once. Zero if it has none.
    pub(super) totals: Vec<u64>,
}

impl Spool {
    pub(super) fn push(
        &mut self,
        SpooledCharge { time, client, cost, kept }: SpooledCharge,
    ) -> Result<()> {
        if client >= self.totals.len() {
            self.totals.resize(client + 1, 0);
        }
        self.totals[client] = self.totals[client].saturating_add(cost.max(kept.unwrap_or(0)));
        let file = match &mut self.file {
            Some(file) => file,
            none => none.insert(BufWriter::new(tempfile::tempfile().context(FAILURE)?)),
        };
        let record =
            [time, client as u64, cost, kept.map_or(REFUNDED, |kept| kept.min(REFUNDED - 1))];
        file.write_all(record.map(u64::to_le_bytes).as_flattened()).context(FAILURE)
    }

    /// All the charges, from the first.
    pub(super) fn charges(&mut self) -> Result<impl Iterator<Item = Result<SpooledCharge>>> {
        let mut reader = None;
        if let Some(file) = &mut self.file {
            file.rewind().context(FAILURE)?;
            reader = Some(BufReader::with_capacity(4096 * RECORD_BYTES, file.get_ref()));
        }
        Ok(std::iter::from_fn(move || read(reader.as_mut()?).context(FAILURE).transpose()))
    }
}

fn read(reader: &mut BufReader<&File>) -> std::io::Result<Option<SpooledCharge>> {
    if reader.fill_buf()?.is_empty() {
        return Ok(None);
    }
    let mut record = [[0; 8]; RECORD_BYTES / 8];
    reader.read_exact(record.as_flattened_mut())?;
    let [time, client, cost, kept] = record.map(u64::from_le_bytes);
    Ok(Some(SpooledCharge {
        time,
        client: client as usize,
        cost,
        kept: (kept != REFUNDED).then_some(kept),
    }))
}
