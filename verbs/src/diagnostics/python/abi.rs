//! Offsets into the structures of CPython 3.11 to 3.13, as it is built with the GIL for a 64-bit machine.

/// The offsets that differ between versions.
pub struct Layout {
    /// This is the major and the minor version, as in the top half of `Py_Version`.
    pub version: u64,
    /// Following these pointers leads from a `PyThreadState` to its innermost `_PyInterpreterFrame`. They are
    /// `cframe` and its `current_frame`, and from 3.13 only `current_frame`.
    pub current_frame: &'static [u64],
    /// This is `f_code` in `_PyInterpreterFrame`, and from 3.13 `f_executable`.
    pub frame_code: u64,
    pub frame_previous: u64,
    pub frame_owner: u64,
    pub co_firstlineno: u64,
    pub co_code_adaptive: u64,
    /// These are the sizes of `PyASCIIObject` and `PyCompactUnicodeObject`, which the characters follow.
    pub ascii_size: u64,
    pub compact_unicode_size: u64,
}

pub static LAYOUTS: [Layout; 3] = [
    Layout {
        version: 0x030b,
        current_frame: &[56, 8],
        frame_code: 32,
        frame_previous: 48,
        frame_owner: 69,
        co_firstlineno: 72,
        co_code_adaptive: 184,
        ascii_size: 48,
        compact_unicode_size: 72,
    },
    Layout {
        version: 0x030c,
        current_frame: &[56, 0],
        frame_code: 0,
        frame_previous: 8,
        frame_owner: 70,
        co_firstlineno: 68,
        co_code_adaptive: 192,
        ascii_size: 40,
        compact_unicode_size: 56,
    },
    Layout {
        version: 0x030d,
        current_frame: &[72],
        frame_code: 0,
        frame_previous: 8,
        frame_owner: 70,
        co_firstlineno: 68,
        co_code_adaptive: 200,
        ascii_size: 40,
        compact_unicode_size: 56,
    },
];

/// This is `prev_instr` in `_PyInterpreterFrame`, and from 3.13 `instr_ptr`.
pub const FRAME_INSTRUCTION: u64 = 56;
pub const FRAME_OWNED_BY_CSTACK: u8 = 3;

// These are in `PyObject`, `PyVarObject` and `PyBytesObject`. A string has its `length` at `OB_SIZE`.
pub const OB_TYPE: u64 = 8;
pub const OB_SIZE: u64 = 16;
pub const OB_SVAL: u64 = 32;

// These are in `PyCodeObject`.
pub const CO_FILENAME: u64 = 112;
pub const CO_NAME: u64 = 120;
pub const CO_LINETABLE: u64 = 136;
/// This is the size of `_Py_CODEUNIT`.
pub const CODE_UNIT: u64 = 2;

// These are `state` in `PyASCIIObject`, and its bit fields. The kind is the size of a character.
pub const STATE: u64 = 32;
pub const STATE_KIND_SHIFT: u8 = 2;
pub const STATE_KIND_MASK: u8 = 7;
pub const STATE_COMPACT: u8 = 1 << 5;
pub const STATE_ASCII: u8 = 1 << 6;

// These are members of `_PyCodeLocationInfoKind`.
pub const PY_CODE_LOCATION_INFO_ONE_LINE0: u8 = 10;
pub const PY_CODE_LOCATION_INFO_ONE_LINE2: u8 = 12;
pub const PY_CODE_LOCATION_INFO_NO_COLUMNS: u8 = 13;
pub const PY_CODE_LOCATION_INFO_LONG: u8 = 14;
