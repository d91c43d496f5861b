//! Wraps the function pointers that libraries hand out.
//!
//! A wrapper must know the function that it replaced, and C gives it nowhere to keep that. So there
//! is a fixed pool of entry points, each bound for good to one original, one hook and one engine. They forward
//! nine integer arguments: the most that any wrapped function has, and harmless to those with fewer.

use std::ffi::c_int;
use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Relaxed, Release};

use az::WrappingAs;
use softefa_verbs::EngineId;

pub type Arguments = [usize; 9];
type Function =
    unsafe extern "C-unwind" fn(usize, usize, usize, usize, usize, usize, usize, usize, usize) -> isize;

/// Runs in place of a function, and calls it when it sees fit.
pub type Hook = unsafe fn(Call) -> isize;

#[derive(Clone, Copy)]
struct Binding {
    original: Function,
    hook: Hook,
    engine: EngineId,
}

#[derive(Clone, Copy)]
pub struct Call<'a> {
    binding: &'static Binding,
    pub arguments: &'a Arguments,
}

impl Call<'_> {
    /// Returns the engine of the object whose function this is.
    #[inline]
    pub fn engine(self) -> EngineId {
        self.binding.engine
    }

    #[inline]
    pub fn proceed(self) -> isize {
        let &[a, b, c, d, e, f, g, h, i] = self.arguments;
        // SAFETY: these are the very arguments with which the program called this function.
        unsafe { (self.binding.original)(a, b, c, d, e, f, g, h, i) }
    }
}

/// Reads an argument or a result that C declares as `int`. The upper half of its register is undefined.
pub fn as_int(register: impl az::WrappingCast<c_int>) -> c_int {
    register.wrapping_as()
}

const SIDE: usize = 32;

static BINDINGS: [OnceLock<Binding>; SIDE * SIDE] = [const { OnceLock::new() }; _];

unsafe extern "C-unwind" fn entry<const ROW: usize, const COLUMN: usize>(
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    e: usize,
    f: usize,
    g: usize,
    h: usize,
    i: usize,
) -> isize {
    let binding = BINDINGS[ROW * SIDE + COLUMN].wait();
    // SAFETY: `wrap` bound this hook to a function that it was written for.
    unsafe { (binding.hook)(Call { binding, arguments: &[a, b, c, d, e, f, g, h, i] }) }
}

macro_rules! entries {
    ($($row:literal)* ; $columns:tt) => { [$(entries!(@row $row $columns)),*] };
    (@row $row:literal [$($column:literal)*]) => { [$(entry::<$row, $column>),*] };
}

static ENTRIES: [[Function; SIDE]; SIDE] = entries!(
    0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31;
    [0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31]
);

/// Puts `hook` before the function in `slot`. An empty slot, a wrapped one, or a full pool changes
/// nothing: the background thread serves calls that are not wrapped.
///
/// # Safety
///
/// `slot` holds null or a pointer to a function that `hook` was written for.
pub unsafe fn wrap(slot: *mut usize, hook: Hook, engine: EngineId) {
    // SAFETY: the caller promises a pointer there. Other threads may be reading it, and get either function.
    let slot = unsafe { AtomicUsize::from_ptr(slot) };
    let entries = ENTRIES.as_flattened();
    let address = slot.load(Relaxed);
    if address == 0 || entries.iter().any(|&entry| entry as usize == address) {
        return;
    }
    // SAFETY: the caller promises that the address is that of a function.
    let original = unsafe { std::mem::transmute::<usize, Function>(address) };
    let is_ours = |binding: &OnceLock<_>| {
        let bound: &Binding = binding.get_or_init(|| Binding { original, hook, engine });
        bound.original as usize == address && std::ptr::fn_addr_eq(bound.hook, hook) && bound.engine == engine
    };
    if let Some(index) = BINDINGS.iter().position(is_ours) {
        slot.store(entries[index] as usize, Release);
    }
}
