//! The exported function that this thread is in.

use std::cell::Cell;

thread_local! {
    static NAME: Cell<&str> = const { Cell::new("") };
}

pub fn within<T>(name: &'static str, body: impl FnOnce() -> T) -> T {
    let outer = NAME.replace(name);
    let result = body();
    NAME.set(outer);
    result
}

/// Returns the name by which the program's source knows the function.
pub fn name() -> &'static str {
    let name = NAME.get();
    name.split('_').next().filter(|it| it.starts_with("cu")).unwrap_or(name)
}

/// Unlike the driver, the runtime initializes itself, chooses a context and remembers its last error.
pub fn is_runtime() -> bool {
    ["cuda", "__cuda", "softefa"].iter().any(|prefix| NAME.get().starts_with(prefix))
}

/// Code that is compiled with `--default-stream per-thread` calls functions with these suffixes.
pub fn has_per_thread_stream() -> bool {
    ["_ptsz", "_ptds"].iter().any(|suffix| NAME.get().ends_with(suffix))
}
