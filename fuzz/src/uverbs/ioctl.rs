//! Builds one ioctl, with mistakes in its framing and its values.
//!
//! No pointer that is written through, and no descriptor, comes from the fuzzer's bytes: they would
//! let a call overwrite the fuzzer itself, or the hub's files.

use std::os::fd::{AsRawFd, RawFd};

use zerocopy::IntoBytes;

use super::program::{Process, REQUEST_BYTES};
use crate::input::Input;

const EFA_DRIVER_ID: u32 = 17;
const MANDATORY: u16 = 1;
const UNKNOWN: u16 = 0x7fff;
const HEADER_BYTES: usize = 24;
const INPUTS_AT: usize = REQUEST_BYTES / 2;

/// The numbers are the likely values, of which the first is valid.
#[derive(Clone, Copy)]
pub enum Field<'a> {
    U8(&'a [u8]),
    U16(&'a [u16]),
    U32(&'a [u32]),
    U64(&'a [u64]),
    Zeros(usize),
    Address,
    DmaBuf,
    Gid,
}

pub struct Ioctl<'a, 'b> {
    pub input: &'a mut Input<'b>,
    process: &'a Process,
    /// Those that earlier calls have made.
    channels: &'a [RawFd],
    object_and_method: [u16; 2],
    attributes: Vec<Vec<u8>>,
    inputs: Vec<u8>,
}

impl<'a, 'b> Ioctl<'a, 'b> {
    pub fn new(input: &'a mut Input<'b>, process: &'a Process, channels: &'a [RawFd]) -> Self {
        let (attributes, inputs) = Default::default();
        Self { input, process, channels, object_and_method: [0; 2], attributes, inputs }
    }

    pub fn method(&mut self, object: u16, method: u16) -> &mut Self {
        self.object_and_method = [object, method];
        self
    }

    pub fn handle(&mut self, id: u16, likely: &[u32]) -> &mut Self {
        let handle = self.input.number(&likely.iter().map(|&it| it.into()).collect::<Vec<u64>>());
        self.attribute(id, 0, handle)
    }

    pub fn dmabuf(&mut self, id: u16) -> &mut Self {
        let fd = self.descriptor(self.process.dmabuf.as_raw_fd());
        self.attribute(id, 0, fd as u64)
    }

    /// Left out if the program has made none.
    pub fn channel(&mut self, id: u16, position: usize) -> &mut Self {
        let Some(&channel) = self.channels.get(position) else { return self };
        let fd = self.descriptor(channel);
        self.attribute(id, 0, fd as u64)
    }

    pub fn output(&mut self, id: u16, length: usize) -> &mut Self {
        let address = self.address();
        self.attribute(id, length, address)
    }

    pub fn fields(&mut self, id: u16, fields: &[Field]) -> &mut Self {
        let mut bytes: Vec<_> = fields.iter().flat_map(|&field| self.field(field)).collect();
        let length = bytes.len();
        // What a longer length finds is the extension of a newer library.
        bytes.resize(length.max(8) + 8, u8::from(self.input.one_in(16)));
        let data = match length {
            ..=8 => u64::from_le_bytes(*bytes.first_chunk().unwrap()),
            _ if self.input.one_in(64) => 0,
            _ => self.process.request_address() + (INPUTS_AT + self.inputs.len()) as u64,
        };
        self.inputs.extend(bytes);
        self.attribute(id, length, data)
    }

    /// The first part of the arena, which replaces all of the last call.
    pub fn finish(&mut self) -> Vec<u8> {
        let count = self.attributes.len() as u16;
        let mut sizes = [HEADER_BYTES as u16 + 16 * count, count];
        let (mut rest, [mut object, mut method]) = ([0, 0, EFA_DRIVER_ID, 0], self.object_and_method);
        match self.input.below(64) {
            60 => self.input.damage(&mut sizes),
            61 => self.input.damage(&mut rest),
            62 => object = UNKNOWN,
            63 => method = UNKNOWN,
            _ => {}
        }
        let head = [sizes[0], object, method, sizes[1]];
        let mut bytes = [head.as_bytes(), rest.as_bytes(), &self.attributes.concat()].concat();
        bytes.resize(INPUTS_AT, 0);
        bytes.extend(&self.inputs);
        bytes.resize(REQUEST_BYTES, 0);
        bytes
    }

    fn attribute(&mut self, mut id: u16, length: usize, data: u64) -> &mut Self {
        let (mut length, mut flags, mut reserved, mut copies) = (length as u16, MANDATORY, 0, 1);
        match self.input.any::<u8>() {
            ..244 => {}
            244..247 => copies = 0,
            247 => copies = 2,
            248..251 => length = length.wrapping_add_signed(self.input.any::<i8>().into()),
            251 => length = self.input.any(),
            252 => flags = self.input.any(),
            253 => reserved = 1,
            _ => (id, flags) = (UNKNOWN, self.input.any()),
        }
        self.attributes
            .extend(vec![[[id, length, flags, reserved].as_bytes(), data.as_bytes()].concat(); copies]);
        self
    }

    fn field(&mut self, field: Field) -> Vec<u8> {
        match field {
            Field::U8(likely) => vec![self.input.number(likely)],
            Field::U16(likely) => self.input.number(likely).as_bytes().into(),
            Field::U32(likely) => self.input.number(likely).as_bytes().into(),
            Field::U64(likely) => self.input.number(likely).as_bytes().into(),
            Field::Zeros(length) => self.damaged(vec![0; length]),
            Field::Gid => self.damaged(self.process.gid().0.into()),
            Field::Address => self.address().as_bytes().into(),
            Field::DmaBuf => (self.descriptor(self.process.dmabuf.as_raw_fd()) as i32).as_bytes().into(),
        }
    }

    fn damaged(&mut self, mut bytes: Vec<u8>) -> Vec<u8> {
        self.input.damage(&mut bytes[..]);
        bytes
    }

    fn address(&mut self) -> u64 {
        match self.input.one_in(12) {
            true => self.input.pick(&self.process.awkward_addresses()),
            false => self.process.scratch_address(),
        }
    }

    fn descriptor(&mut self, right: RawFd) -> i64 {
        if !self.input.one_in(8) {
            return right.into();
        }
        let open = self.channels.iter().copied().chain([self.process.dmabuf.as_raw_fd()]).map(i64::from);
        self.input.pick(&open.chain([-1, i32::MAX.into(), i64::MAX]).collect::<Vec<_>>())
    }
}
