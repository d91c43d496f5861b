//! Writes and finds netlink attributes, each of which is an `nlattr`, a value and padding.

use az::Az;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::abi::netlink::{NLA_ALIGNTO, nlattr};

/// A sequence of encoded attributes.
#[derive(Default)]
pub(super) struct Attributes(pub Vec<u8>);

impl Attributes {
    pub fn with(mut self, nla_type: u16, value: &(impl IntoBytes + Immutable + ?Sized)) -> Self {
        let nla_len = (size_of::<nlattr>() + size_of_val(value)).az();
        self.0.extend(nlattr { nla_len, nla_type }.as_bytes());
        self.0.extend(value.as_bytes());
        self.0.resize(self.0.len().next_multiple_of(NLA_ALIGNTO), 0);
        self
    }

    pub fn with_nested(self, nla_type: u16, inner: &Self) -> Self {
        self.with(nla_type, &inner.0[..])
    }

    pub fn with_text(self, nla_type: u16, text: &str) -> Self {
        self.with(nla_type, format!("{text}\0").as_bytes())
    }
}

/// Returns the value of the first attribute of the wanted type.
pub(super) fn find(mut attributes: &[u8], wanted: u16) -> Option<&[u8]> {
    loop {
        let (nlattr { nla_len, nla_type }, _) = nlattr::read_from_prefix(attributes).ok()?;
        let value = attributes.get(size_of::<nlattr>()..nla_len.into())?;
        if nla_type == wanted {
            return Some(value);
        }
        attributes = attributes.get(usize::from(nla_len).next_multiple_of(NLA_ALIGNTO)..)?;
    }
}

pub(super) fn find_u32(attributes: &[u8], wanted: u16) -> Option<u32> {
    u32::read_from_bytes(find(attributes, wanted)?).ok()
}
