//! The kernel's ABI, with one module for each of its headers.
//!
//! Every constant, structure and field has upstream's name, and only those that softefa needs are here.
//! The macros below list what they declare, and `tests/abi` holds those lists against the headers.

#![allow(non_camel_case_types, reason = "the structures have upstream's names")]

pub mod efa_abi;
pub mod ib_user_ioctl_cmds;
pub mod ib_user_ioctl_verbs;
pub mod ib_user_verbs;
pub mod ib_verbs;
pub mod magic;
pub mod netlink;
pub mod rdma_netlink;
pub mod rdma_user_ioctl_cmds;

/// Pairs each of some constant C expressions with the value that it has here.
pub type Facts = &'static [(&'static str, i128)];

/// Declares constants, and lists them in `CONSTANTS`.
macro_rules! constants {
    ($(pub const $name:ident: $type:ty = $value:expr;)*) => {
        $(pub const $name: $type = $value;)*

        pub const CONSTANTS: super::Facts = &[$((stringify!($name), $name as i128)),*];
    };
}
use constants;

/// Declares structures, and lists their sizes and the offsets and sizes of their fields in `LAYOUTS`.
///
/// They are in the machine's own byte order. A flexible array at the end of a structure is left out.
macro_rules! structures {
    ($(pub struct $name:ident { $($(#[$meta:meta])* pub $field:ident: $type:ty,)* })*) => {
        $(
            #[derive(Clone, Copy, Default, zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable)]
            #[repr(C)]
            pub struct $name { $($(#[$meta])* pub $field: $type,)* }
        )*

        pub const LAYOUTS: super::Facts = &[$(
            (concat!("sizeof(struct ", stringify!($name), ")"), size_of::<$name>() as i128),
            $(
                (
                    concat!("offsetof(struct ", stringify!($name), ", ", stringify!($field), ")"),
                    std::mem::offset_of!($name, $field) as i128,
                ),
                (
                    concat!("sizeof(((struct ", stringify!($name), " *)0)->", stringify!($field), ")"),
                    size_of::<$type>() as i128,
                ),
            )*
        )*];
    };
}
use structures;
