//! Builds one ioctl, with mistakes in its framing and its values.
//!
//! No pointer that is written through, and no descriptor, comes from the fuzzer's bytes: they would
//! let a call overwrite the fuzzer itself, or the hub's files.

use std::mem::offset_of;
use std::os::fd::{AsRawFd, RawFd};

use az::{Az, WrappingAs};
use zerocopy::IntoBytes;

use super::program::{Process, REQUEST_BYTES};
use crate::input::Input;
use softefa_verbs::abi::ib_user_ioctl_verbs::RDMA_DRIVER_EFA;
use softefa_verbs::abi::rdma_user_ioctl_cmds::{
    UVERBS_ATTR_F_MANDATORY, ib_uverbs_attr, ib_uverbs_ioctl_hdr,
};

/// No object, method or attribute has this id.
const UNKNOWN: u16 = 0x7fff;
const INPUTS_AT: usize = REQUEST_BYTES / 2;

/// One field of an input. The numbers are its likely values, of which the first is valid.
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
    /// Earlier calls have made these event descriptors.
    channels: &'a [RawFd],
    object_id: u16,
    method_id: u16,
    attributes: Vec<ib_uverbs_attr>,
    inputs: Vec<u8>,
}

impl<'a, 'b> Ioctl<'a, 'b> {
    pub fn new(input: &'a mut Input<'b>, process: &'a Process, channels: &'a [RawFd]) -> Self {
        Self {
            input,
            process,
            channels,
            object_id: 0,
            method_id: 0,
            attributes: Vec::new(),
            inputs: Vec::new(),
        }
    }

    pub fn method(&mut self, object: u16, method: u16) -> &mut Self {
        self.object_id = object;
        self.method_id = method;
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

    /// Adds nothing if the program has made no such channel.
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

    /// Returns the first part of the arena, which replaces all of the last call.
    pub fn finish(&mut self) -> Vec<u8> {
        let mut header = ib_uverbs_ioctl_hdr {
            length: (size_of::<ib_uverbs_ioctl_hdr>() + self.attributes.as_bytes().len()).az(),
            object_id: self.object_id,
            method_id: self.method_id,
            num_attrs: self.attributes.len().az(),
            driver_id: RDMA_DRIVER_EFA,
            ..Default::default()
        };
        match self.input.below(64) {
            60 => {
                let mut sizes = [header.length, header.num_attrs];
                self.input.damage(&mut sizes);
                [header.length, header.num_attrs] = sizes;
            }
            61 => self.input.damage(&mut header.as_mut_bytes()[offset_of!(ib_uverbs_ioctl_hdr, reserved1)..]),
            62 => header.object_id = UNKNOWN,
            63 => header.method_id = UNKNOWN,
            _ => {}
        }
        let mut bytes = [header.as_bytes(), self.attributes.as_bytes()].concat();
        bytes.resize(INPUTS_AT, 0);
        bytes.extend(&self.inputs);
        bytes.resize(REQUEST_BYTES, 0);
        bytes
    }

    fn attribute(&mut self, attr_id: u16, length: usize, data: u64) -> &mut Self {
        let mut attribute =
            ib_uverbs_attr { attr_id, len: length.az(), flags: UVERBS_ATTR_F_MANDATORY, attr_data: 0, data };
        let mut copies = 1;
        match self.input.any::<u8>() {
            ..244 => {}
            244..247 => copies = 0,
            247 => copies = 2,
            248..251 => attribute.len = attribute.len.wrapping_add_signed(self.input.any::<i8>().into()),
            251 => attribute.len = self.input.any(),
            252 => attribute.flags = self.input.any(),
            253 => attribute.attr_data = 1,
            _ => attribute = ib_uverbs_attr { attr_id: UNKNOWN, flags: self.input.any(), ..attribute },
        }
        self.attributes.extend(std::iter::repeat_n(attribute, copies));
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
            Field::DmaBuf => {
                self.descriptor(self.process.dmabuf.as_raw_fd()).wrapping_as::<i32>().as_bytes().into()
            }
        }
    }

    fn damaged(&mut self, mut bytes: Vec<u8>) -> Vec<u8> {
        self.input.damage(&mut bytes[..]);
        bytes
    }

    fn address(&mut self) -> u64 {
        if self.input.one_in(12) {
            self.input.pick(&self.process.awkward_addresses())
        } else {
            self.process.scratch_address()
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
