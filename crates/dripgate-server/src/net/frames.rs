//! Follows the frames that an HTTP/2 client sends, to tell what it makes the server keep.

const PREFACE_BYTES: usize = 24;
const DATA: u8 = 0;
const HEADERS: u8 = 1;
const CONTINUATION: u8 = 9;
const END_HEADERS: u8 = 4;

#[derive(Default)]
pub(super) struct Frames {
    header: [u8; 9],
    header_bytes: usize,
    /// What is still to come of the current frame's payload.
    payload_left: usize,
    is_data: bool,
    /// Compressed headers can be small on the wire and large in memory, so their size says little.
    pub(super) are_headers_unfinished: bool,
}

impl Frames {
    pub(super) fn new() -> Self {
        Self { payload_left: PREFACE_BYTES, ..Self::default() }
    }

    /// Takes the next bytes from the client, and says how many of them belong to bodies.
    pub(super) fn scan(&mut self, mut bytes: &[u8]) -> usize {
        let mut body_bytes = 0;
        while !bytes.is_empty() {
            if self.payload_left > 0 {
                let payload = self.payload_left.min(bytes.len());
                self.payload_left -= payload;
                body_bytes += if self.is_data { payload } else { 0 };
                bytes = &bytes[payload..];
            } else {
                // A read seldom cuts a frame's header.
                if let (0, Some((header, rest))) = (self.header_bytes, bytes.split_first_chunk()) {
                    (self.header, bytes) = (*header, rest);
                } else {
                    (self.header[self.header_bytes], bytes) = (bytes[0], &bytes[1..]);
                    self.header_bytes = (self.header_bytes + 1) % self.header.len();
                    if self.header_bytes > 0 {
                        continue;
                    }
                }
                let [high, middle, low, kind, ..] = self.header;
                self.payload_left = u32::from_be_bytes([0, high, middle, low]) as usize;
                self.is_data = kind == DATA;
            }
            if let (0, [_, _, _, HEADERS | CONTINUATION, flags, ..]) =
                (self.payload_left, self.header)
            {
                self.are_headers_unfinished = flags & END_HEADERS == 0;
            }
        }
        body_bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_are_followed_wherever_reads_cut_them() {
        let frame = |kind, flags, length: u8| {
            [vec![0, 0, length, kind, flags, 0, 0, 0, 1], vec![DATA; length.into()]].concat()
        };
        let frames = [frame(HEADERS, END_HEADERS, 3), frame(DATA, 0, 20), frame(HEADERS, 0, 0)];
        let bytes = [vec![0; PREFACE_BYTES], frames.concat()].concat();
        for size in 1..=bytes.len() {
            let mut frames = Frames::new();
            let body_bytes: usize = bytes.chunks(size).map(|read| frames.scan(read)).sum();
            assert_eq!((body_bytes, frames.are_headers_unfinished), (20, true), "{size}");
        }
    }
}
