//! Bytes that are written at one end and taken at the other, and lie in one piece.

#[derive(Default)]
pub(crate) struct Buffer {
    bytes: Vec<u8>,
    start: usize,
    end: usize,
}

impl Buffer {
    pub fn data(&self) -> &[u8] {
        &self.bytes[self.start..self.end]
    }

    pub fn consume(&mut self, length: usize) {
        self.start += length;
        if self.start == self.end {
            (self.start, self.end) = (0, 0);
        }
    }

    /// Returns exactly that much room. [`Buffer::fill`] says how much of it was used.
    pub fn space(&mut self, length: usize) -> &mut [u8] {
        if self.end + length > self.bytes.len() {
            self.bytes.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
            self.bytes.resize(self.bytes.len().max(2 * (self.end + length)), 0);
        }
        &mut self.bytes[self.end..][..length]
    }

    pub fn fill(&mut self, length: usize) {
        self.end += length;
    }
}
