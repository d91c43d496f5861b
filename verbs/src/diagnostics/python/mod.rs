//! Reads the calling thread's Python frames.
//!
//! The thread may not hold the GIL, and must not wait for it under our lock. So nothing here calls into the
//! interpreter, except to read a thread-local pointer. Only a thread itself changes its frames, and they keep
//! their code objects alive. Every read is guarded, so a layout that we do not know gives no frames.
#![allow(unsafe_code, reason = "looks up the interpreter's symbols")]

mod abi;

use std::ffi::CStr;
use std::sync::OnceLock;

use softefa_fabric::telemetry::SourceFrame;
use zerocopy::{FromBytes, IntoBytes};

use self::abi::*;
use crate::memory::{copy_from_program, read_from_program};

const MAX_DEPTH: usize = 32;
const MAX_NAME: usize = 512;
const MAX_LINE_TABLE: usize = 1 << 20;
/// Files with one of these in their path are those of installed packages, or of Python itself.
const LIBRARY_PATHS: [&str; 4] = ["/site-packages/", "/dist-packages/", "/lib/python3", "<frozen "];

/// This is `PyGILState_GetThisThreadState`.
type ThreadState = unsafe extern "C" fn() -> u64;

struct Interpreter {
    layout: &'static Layout,
    code_type: u64,
    thread_state: ThreadState,
}

static INTERPRETER: OnceLock<Interpreter> = OnceLock::new();

/// Must not run under our lock, because a constructor that calls a verb holds the loader's.
pub(crate) fn find_interpreter() {
    if INTERPRETER.get().is_none()
        && let Some(interpreter) = Interpreter::find()
    {
        let _ = INTERPRETER.set(interpreter);
    }
}

/// Returns the innermost frame, even if a library's, and then the program's own, up to `count` in all.
pub(crate) fn frames(count: usize) -> Vec<SourceFrame> {
    let Some(interpreter) = INTERPRETER.get() else { return Vec::new() };
    let Layout { current_frame, frame_previous, .. } = *interpreter.layout;
    // SAFETY: the function needs no GIL, and returns null in a thread that Python does not know.
    let state = Some(unsafe { (interpreter.thread_state)() }).filter(|&state| state != 0);
    let innermost =
        state.and_then(|state| current_frame.iter().try_fold(state, |at, &next| pointer(at, next)));
    let mut frames = Vec::new();
    for frame in std::iter::successors(innermost, |&frame| pointer(frame, frame_previous)).take(MAX_DEPTH) {
        let may_be_library = frames.is_empty();
        frames.extend(interpreter.describe(frame, may_be_library));
        if frames.len() == count {
            break;
        }
    }
    frames
}

fn field<T: FromBytes + IntoBytes>(object: u64, offset: u64) -> Option<T> {
    read_from_program(object.wrapping_add(offset)).ok()
}

fn pointer(object: u64, offset: u64) -> Option<u64> {
    field(object, offset).filter(|&address| address != 0)
}

fn bytes(object: u64, offset: u64, length: usize) -> Option<Vec<u8>> {
    let mut bytes = vec![0; length];
    copy_from_program(object.wrapping_add(offset), &mut bytes).ok().map(|()| bytes)
}

fn symbol(name: &CStr) -> Option<usize> {
    // SAFETY: the name is a C string.
    let address = unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) };
    if address.is_null() {
        // SAFETY: this only clears the error, which the program must not find.
        unsafe { libc::dlerror() };
    }
    (!address.is_null()).then_some(address as usize)
}

impl Interpreter {
    fn find() -> Option<Self> {
        // SAFETY: `Py_Version` is a constant `unsigned long`.
        let version = unsafe { *(symbol(c"Py_Version")? as *const u64) } >> u16::BITS;
        let thread_state = symbol(c"PyGILState_GetThisThreadState")?;
        Some(Self {
            layout: LAYOUTS.iter().find(|layout| layout.version == version)?,
            code_type: symbol(c"PyCode_Type")? as u64,
            // SAFETY: this is the function's signature.
            thread_state: unsafe { std::mem::transmute::<usize, ThreadState>(thread_state) },
        })
    }

    fn describe(&self, frame: u64, may_be_library: bool) -> Option<SourceFrame> {
        let layout = self.layout;
        let code = pointer(frame, layout.frame_code)?;
        if field::<u8>(frame, layout.frame_owner)? == FRAME_OWNED_BY_CSTACK
            || pointer(code, OB_TYPE)? != self.code_type
        {
            return None;
        }
        let file = self.string(pointer(code, CO_FILENAME)?)?;
        if !may_be_library && LIBRARY_PATHS.iter().any(|part| file.contains(part)) {
            return None;
        }
        let offset =
            pointer(frame, FRAME_INSTRUCTION)?.checked_sub(code.wrapping_add(layout.co_code_adaptive))?;
        let table = pointer(code, CO_LINETABLE)?;
        let table = bytes(table, OB_SVAL, field::<usize>(table, OB_SIZE)?.min(MAX_LINE_TABLE))?;
        let line = line_of(&table, field(code, layout.co_firstlineno)?, offset / CODE_UNIT)?;
        Some(SourceFrame { function: self.string(pointer(code, CO_NAME)?)?, file, line })
    }

    fn string(&self, object: u64) -> Option<String> {
        let state = field::<u8>(object, STATE).filter(|state| state & STATE_COMPACT != 0)?;
        let width = Some(usize::from(state >> STATE_KIND_SHIFT & STATE_KIND_MASK)).filter(|&it| it > 0)?;
        let start =
            if state & STATE_ASCII != 0 { self.layout.ascii_size } else { self.layout.compact_unicode_size };
        let bytes = bytes(object, start, field::<usize>(object, OB_SIZE)?.min(MAX_NAME) * width)?;
        let number =
            |character: &[u8]| character.iter().rev().fold(0, |sum, &byte| sum << 8 | u32::from(byte));
        Some(
            bytes
                .chunks(width)
                .map(|it| char::from_u32(number(it)).unwrap_or(char::REPLACEMENT_CHARACTER))
                .collect(),
        )
    }
}

/// Finds the line of an instruction in a `co_linetable`. Each entry starts with the only byte in it that has
/// the top bit set. That byte has the entry's kind in four bits, and its instructions, less one, in three.
fn line_of(table: &[u8], first_line: u32, instruction: u64) -> Option<u32> {
    let (mut line, mut end) = (first_line, 0);
    for entry in table.chunk_by(|_, next| next & 0x80 == 0) {
        let step = match entry[0] >> 3 & 0xf {
            kind @ PY_CODE_LOCATION_INFO_ONE_LINE0..=PY_CODE_LOCATION_INFO_ONE_LINE2 => {
                (kind - PY_CODE_LOCATION_INFO_ONE_LINE0).into()
            }
            PY_CODE_LOCATION_INFO_NO_COLUMNS | PY_CODE_LOCATION_INFO_LONG => signed_varint(&entry[1..])?,
            _ => 0,
        };
        line = line.wrapping_add_signed(step);
        end += u64::from(entry[0] & 7) + 1;
        if instruction < end {
            return Some(line);
        }
    }
    None
}

/// Each byte has six bits of the number, the lowest first, and then one that says if more follow. The
/// number's lowest bit is its sign.
fn signed_varint(bytes: &[u8]) -> Option<i32> {
    let last = bytes.iter().position(|byte| byte & 0x40 == 0)?;
    let number = bytes[..=last].iter().rev().fold(0u32, |sum, byte| sum << 6 | u32::from(byte & 0x3f));
    let magnitude = (number >> 1).cast_signed();
    Some(if number & 1 == 0 { magnitude } else { -magnitude })
}

#[cfg(test)]
mod tests {
    use super::line_of;

    #[test]
    fn lines_step_forwards_and_back() {
        // Two instructions are a line down, one is 100 further, and three are two lines back.
        let table = [0x80 | 11 << 3 | 1, 0, 0, 0x80 | 13 << 3, 0x48, 3, 0x80 | 13 << 3 | 2, 5];
        let lines = [0, 1, 2, 3, 5, 6].map(|instruction| line_of(&table, 10, instruction));
        assert_eq!(lines, [Some(11), Some(11), Some(111), Some(109), Some(109), None]);
    }
}
