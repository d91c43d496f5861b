//! The framing of the uverbs ioctl: a header, then attributes that hold or point to the arguments.

#![allow(unsafe_code, reason = "writes results to addresses that the program chose")]

use std::mem::offset_of;
use std::ops::RangeInclusive;

use softefa_os::page::page_size;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::context::{Handle, Kind};
use crate::Error;
use crate::abi::ib_user_ioctl_cmds::{UVERBS_ATTR_UHW_IN, UVERBS_ATTR_UHW_OUT};
use crate::abi::ib_user_ioctl_verbs::RDMA_DRIVER_EFA;
use crate::abi::rdma_user_ioctl_cmds::{
    UVERBS_ATTR_F_MANDATORY, UVERBS_ATTR_F_VALID_OUTPUT, ib_uverbs_attr, ib_uverbs_ioctl_hdr,
};
use crate::error::require;
use crate::memory::{copy_from_program, copy_to_program, read_from_program};

/// An input of up to this many bytes is held in its attribute. A longer one is pointed to.
const MAX_INLINE: usize = size_of::<u64>();

pub(super) fn read_header(address: u64) -> Result<ib_uverbs_ioctl_hdr, Error> {
    let header: ib_uverbs_ioctl_hdr = read_from_program(address)?;
    let length = attribute_offset(header.num_attrs);
    require(length == header.length.into() && length <= page_size(), "length of ioctl", header.length)?;
    if header.reserved1 != 0 || header.reserved2 != 0 {
        return Err(Error::UnknownToAbi("header field"));
    }
    require(header.driver_id == RDMA_DRIVER_EFA, "driver id", header.driver_id)?;
    Ok(header)
}

fn attribute_offset(index: u16) -> u64 {
    (size_of::<ib_uverbs_ioctl_hdr>() + usize::from(index) * size_of::<ib_uverbs_attr>()) as u64
}

#[expect(clippy::cast_possible_truncation, reason = "the size is checked, and `try_from` is not const")]
const fn length_of<T>() -> u16 {
    assert!(size_of::<T>() <= u16::MAX as usize);
    size_of::<T>() as u16
}

/// What a method expects of one attribute.
#[derive(Clone)]
pub(super) struct Attribute {
    id: u16,
    length: RangeInclusive<u16>,
    required: bool,
}

impl Attribute {
    /// These two carry the driver's own request and response, which the kernel calls `udata`.
    pub const DRIVER_IN: Self = Self::at_least::<()>(UVERBS_ATTR_UHW_IN).optional();
    pub const DRIVER_OUT: Self = Self::at_least::<()>(UVERBS_ATTR_UHW_OUT).optional();

    /// Expects a handle or a descriptor.
    pub const fn object(id: u16) -> Self {
        Self::of::<()>(id)
    }

    pub const fn of<T>(id: u16) -> Self {
        Self { id, length: length_of::<T>()..=length_of::<T>(), required: true }
    }

    pub const fn at_least<T>(id: u16) -> Self {
        Self { id, length: length_of::<T>()..=u16::MAX, required: true }
    }

    /// Expects flags, for which old libraries pass four bytes and new ones eight.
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
    /// Each attribute is paired with its address in the program's memory.
    attributes: Vec<(u64, ib_uverbs_attr)>,
    /// The call has created this object, which is destroyed again if the program cannot be told of it.
    pub created: Option<(Handle, Kind)>,
}

impl Call {
    /// # Safety
    ///
    /// The requirements are those of [`crate::process::ioctl`].
    pub unsafe fn read(
        address: u64,
        header: &ib_uverbs_ioctl_hdr,
        expected: &[Attribute],
    ) -> Result<Self, Error> {
        let mut call = Self { attributes: Vec::new(), created: None };
        for index in 0..header.num_attrs {
            let at = address.wrapping_add(attribute_offset(index));
            let raw: ib_uverbs_attr = read_from_program(at)?;
            let bad = |problem| Err(Error::BadAttribute { id: raw.attr_id, problem });
            match expected.iter().find(|attribute| attribute.id == raw.attr_id) {
                None if raw.flags & UVERBS_ATTR_F_MANDATORY != 0 => {
                    return Err(Error::UnknownToAbi("attribute"));
                }
                None => {}
                Some(attribute) if call.has(attribute) => return bad("is given twice"),
                Some(attribute) if !attribute.length.contains(&raw.len) => {
                    return bad("has the wrong length");
                }
                Some(_) if raw.attr_data != 0 => return bad("has reserved bits set"),
                Some(_) => call.attributes.push((at, raw)),
            }
        }
        match expected.iter().find(|attribute| attribute.required && !call.has(attribute)) {
            Some(attribute) => Err(Error::BadAttribute { id: attribute.id, problem: "is missing" }),
            None => Ok(call),
        }
    }

    fn find(&self, attribute: &Attribute) -> Option<(u64, ib_uverbs_attr)> {
        self.attributes.iter().copied().find(|(_, raw)| raw.attr_id == attribute.id)
    }

    pub fn has(&self, attribute: &Attribute) -> bool {
        self.find(attribute).is_some()
    }

    /// Returns zero if the attribute is absent.
    pub fn length(&self, attribute: &Attribute) -> usize {
        self.find(attribute).map_or(0, |(_, raw)| raw.len.into())
    }

    /// Returns the number that is held in the attribute itself, or zero if the attribute is absent.
    pub fn number(&self, attribute: &Attribute) -> u64 {
        self.find(attribute).map_or(0, |(_, raw)| match raw.len {
            1..8 => raw.data & ((1 << (8 * raw.len)) - 1),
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
            let inline = at + offset_of!(ib_uverbs_attr, data) as u64;
            copy_from_program(if bytes.len() <= MAX_INLINE { inline } else { raw.data }, &mut bytes)?;
        }
        bytes.resize(bytes.len().max(size_of::<T>()), 0);
        Ok(T::read_from_prefix(&bytes)
            .ok()
            .filter(|(_, rest)| rest.iter().all(|&byte| byte == 0))
            .map(|(value, _)| value))
    }

    /// Reads the driver's request, of which at least `needed` bytes must be given.
    pub fn driver_input<T: FromBytes + IntoBytes>(&self, needed: usize) -> Result<T, Error> {
        if self.length(&Attribute::DRIVER_IN) < needed {
            return Err(Error::Misuse("the driver's part of the request is too short"));
        }
        self.input(&Attribute::DRIVER_IN)?.ok_or(Error::Unsupported("such extension of the driver's request"))
    }

    /// Returns a handle that the method declares as optional, but that this kind of object needs.
    pub fn needed_handle(&self, attribute: &Attribute) -> Result<Handle, Error> {
        if self.has(attribute) { Ok(self.handle(attribute)) } else { Err(Error::AbsentHandle(attribute.id)) }
    }

    /// Writes as much of `value` as the program has room for, and zeros in any room beyond.
    pub fn output(
        &self,
        attribute: &Attribute,
        value: &(impl IntoBytes + Immutable + ?Sized),
    ) -> Result<(), Error> {
        let Some((at, raw)) = self.find(attribute) else { return Ok(()) };
        let mut bytes = value.as_bytes().to_vec();
        bytes.resize(raw.len.into(), 0);
        // SAFETY: the caller of `Call::read` has offered the attributes and their buffers for results.
        unsafe { copy_to_program(raw.data, &bytes[..]) }?;
        let flags = at + offset_of!(ib_uverbs_attr, flags) as u64;
        // SAFETY: the caller of `Call::read` has offered the attributes and their buffers for results.
        unsafe { copy_to_program(flags, &(raw.flags | UVERBS_ATTR_F_VALID_OUTPUT)) }
    }

    /// Writes a new handle or descriptor into the attribute itself.
    pub fn output_object(&self, attribute: &Attribute, value: u64) -> Result<(), Error> {
        let Some((at, _)) = self.find(attribute) else { return Ok(()) };
        // SAFETY: the caller of `Call::read` has offered the attributes and their buffers for results.
        unsafe { copy_to_program(at + offset_of!(ib_uverbs_attr, data) as u64, &value) }
    }
}
