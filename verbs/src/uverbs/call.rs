//! The framing of the uverbs ioctl: a header, then attributes that hold or point to the arguments.

#![allow(unsafe_code, reason = "writes results to addresses that the program chose")]

use std::ops::RangeInclusive;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::context::Handle;
use crate::abi::EFA_DRIVER_ID;
use crate::error::require;
use crate::memory::{copy_from_program, copy_to_program, read_from_program};
use crate::{Error, PAGE_SIZE};

pub const RDMA_VERBS_IOCTL: u32 = 0xc018_1b01;

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub(super) struct Header {
    length: u16,
    pub object: u16,
    pub method: u16,
    attributes: u16,
    reserved1: u64,
    driver: u32,
    reserved2: u32,
}

impl Header {
    pub fn read(address: u64) -> Result<Self, Error> {
        let header: Self = read_from_program(address)?;
        let length = size_of::<Self>() + usize::from(header.attributes) * size_of::<RawAttribute>();
        require(
            length == header.length.into() && length as u64 <= PAGE_SIZE,
            "length of ioctl",
            header.length,
        )?;
        if header.reserved1 != 0 || header.reserved2 != 0 {
            return Err(Error::UnknownToAbi("header field"));
        }
        require(header.driver == EFA_DRIVER_ID, "driver id", header.driver)?;
        Ok(header)
    }
}

#[derive(Clone, Copy, FromBytes, IntoBytes)]
#[repr(C)]
struct RawAttribute {
    id: u16,
    length: u16,
    flags: u16,
    reserved: u16,
    /// A handle, an input of up to eight bytes, or a pointer.
    data: u64,
}

impl RawAttribute {
    const MANDATORY: u16 = 1;
    const VALID_OUTPUT: u16 = 1 << 1;
}

/// What a method expects of one attribute.
#[derive(Clone)]
pub(super) struct Attribute {
    id: u16,
    length: RangeInclusive<u16>,
    required: bool,
}

impl Attribute {
    /// The driver's own request and response, beside the core's.
    pub const DRIVER_IN: Self = Self::at_least(0x1000, 0).optional();
    pub const DRIVER_OUT: Self = Self::at_least(0x1001, 0).optional();

    /// A handle or a descriptor.
    pub const fn object(id: u16) -> Self {
        Self::of::<()>(id)
    }

    pub const fn of<T>(id: u16) -> Self {
        Self { id, length: size_of::<T>() as u16..=size_of::<T>() as u16, required: true }
    }

    pub const fn at_least(id: u16, length: u16) -> Self {
        Self { id, length: length..=u16::MAX, required: true }
    }

    /// Old libraries pass four bytes, new ones eight.
    pub const fn flags(id: u16) -> Self {
        Self { id, length: 4..=8, required: false }
    }

    pub const fn required(self) -> Self {
        Self { required: true, ..self }
    }

    pub const fn optional(self) -> Self {
        Self { required: false, ..self }
    }
}

/// The attributes of one ioctl, checked against its method's list.
pub(super) struct Call {
    /// Each with its own address.
    attributes: Vec<(u64, RawAttribute)>,
    /// Destroyed again if its creation cannot be reported.
    pub created: Option<(Handle, super::context::Kind)>,
}

impl Call {
    /// # Safety
    ///
    /// As for [`crate::process::ioctl`].
    pub unsafe fn read(address: u64, header: &Header, expected: &[Attribute]) -> Result<Self, Error> {
        let mut call = Self { attributes: Vec::new(), created: None };
        for index in 0..usize::from(header.attributes) {
            let at = address.wrapping_add((size_of::<Header>() + index * size_of::<RawAttribute>()) as u64);
            let raw: RawAttribute = read_from_program(at)?;
            let bad = |problem| Err(Error::BadAttribute { id: raw.id, problem });
            match expected.iter().find(|attribute| attribute.id == raw.id) {
                None if raw.flags & RawAttribute::MANDATORY != 0 => {
                    return Err(Error::UnknownToAbi("attribute"));
                }
                None => {}
                Some(attribute) if call.has(attribute) => return bad("is given twice"),
                Some(attribute) if !attribute.length.contains(&raw.length) => {
                    return bad("has the wrong length");
                }
                Some(_) if raw.reserved != 0 => return bad("has reserved bits set"),
                Some(_) => call.attributes.push((at, raw)),
            }
        }
        match expected.iter().find(|attribute| attribute.required && !call.has(attribute)) {
            Some(attribute) => Err(Error::BadAttribute { id: attribute.id, problem: "is missing" }),
            None => Ok(call),
        }
    }

    fn find(&self, attribute: &Attribute) -> Option<(u64, RawAttribute)> {
        self.attributes.iter().copied().find(|(_, raw)| raw.id == attribute.id)
    }

    pub fn has(&self, attribute: &Attribute) -> bool {
        self.find(attribute).is_some()
    }

    /// Zero if it is absent.
    pub fn length(&self, attribute: &Attribute) -> usize {
        self.find(attribute).map_or(0, |(_, raw)| raw.length.into())
    }

    /// A number that is held in the attribute itself; zero if it is absent.
    pub fn number(&self, attribute: &Attribute) -> u64 {
        self.find(attribute).map_or(0, |(_, raw)| match raw.length {
            1..8 => raw.data & ((1 << (8 * raw.length)) - 1),
            _ => raw.data,
        })
    }

    pub fn handle(&self, attribute: &Attribute) -> Handle {
        Handle(self.number(attribute))
    }

    /// Reads a structure that may be older or newer than ours. A short one is extended with zeros;
    /// a long one with anything but zeros beyond ours gives `None`.
    pub fn input<T: FromBytes + IntoBytes>(&self, attribute: &Attribute) -> Result<Option<T>, Error> {
        let mut bytes = vec![0; self.length(attribute)];
        if let Some((at, raw)) = self.find(attribute) {
            let inline = at + std::mem::offset_of!(RawAttribute, data) as u64;
            copy_from_program(if bytes.len() <= 8 { inline } else { raw.data }, &mut bytes)?;
        }
        bytes.resize(bytes.len().max(size_of::<T>()), 0);
        Ok(T::read_from_prefix(&bytes)
            .ok()
            .filter(|(_, rest)| rest.iter().all(|&byte| byte == 0))
            .map(|(value, _)| value))
    }

    /// The driver's request, of which at least `needed` bytes must be given.
    pub fn driver_input<T: FromBytes + IntoBytes>(&self, needed: usize) -> Result<T, Error> {
        if self.length(&Attribute::DRIVER_IN) < needed {
            return Err(Error::Misuse("the driver's part of the request is too short"));
        }
        self.input(&Attribute::DRIVER_IN)?.ok_or(Error::Unsupported("such extension of the driver's request"))
    }

    /// For a handle that only some kinds of object need, so that the method looks for it itself.
    pub fn needed_handle(&self, attribute: &Attribute) -> Result<Handle, Error> {
        self.has(attribute).then(|| self.handle(attribute)).ok_or(Error::AbsentHandle(attribute.id))
    }

    /// Writes as much of `value` as the program has room for, and zeros in any room beyond.
    pub fn output(
        &self,
        attribute: &Attribute,
        value: &(impl IntoBytes + Immutable + ?Sized),
    ) -> Result<(), Error> {
        let Some((at, raw)) = self.find(attribute) else { return Ok(()) };
        let mut bytes = value.as_bytes().to_vec();
        bytes.resize(raw.length.into(), 0);
        // SAFETY: the caller of `Call::read` has offered the attributes and their buffers for results.
        unsafe { copy_to_program(raw.data, &bytes[..]) }?;
        let flags = at + std::mem::offset_of!(RawAttribute, flags) as u64;
        // SAFETY: the caller of `Call::read` has offered the attributes and their buffers for results.
        unsafe { copy_to_program(flags, &(raw.flags | RawAttribute::VALID_OUTPUT)) }
    }

    /// A new handle or descriptor goes back in the attribute itself.
    pub fn output_object(&self, attribute: &Attribute, value: u64) -> Result<(), Error> {
        let Some((at, _)) = self.find(attribute) else { return Ok(()) };
        // SAFETY: the caller of `Call::read` has offered the attributes and their buffers for results.
        unsafe { copy_to_program(at + std::mem::offset_of!(RawAttribute, data) as u64, &value) }
    }
}
