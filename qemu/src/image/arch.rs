//! The architectures of guests and hosts, and what Debian and Linux call them.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize, strum::Display, strum::EnumString)]
#[strum(ascii_case_insensitive)]
pub enum Arch {
    #[strum(to_string = "x86-64", serialize = "x86_64", serialize = "amd64")]
    X86_64,
    #[strum(to_string = "arm64", serialize = "aarch64")]
    Arm64,
}

impl Arch {
    pub const HOST: Self = if cfg!(target_arch = "aarch64") { Self::Arm64 } else { Self::X86_64 };

    pub fn is_foreign(self) -> bool {
        self != Self::HOST
    }

    pub(crate) fn choose<T>(self, x86_64: T, arm64: T) -> T {
        match self {
            Self::X86_64 => x86_64,
            Self::Arm64 => arm64,
        }
    }

    pub(crate) fn in_debian(self) -> &'static str {
        self.choose("amd64", "arm64")
    }

    pub(crate) fn triplet(self) -> &'static str {
        self.choose("x86_64-linux-gnu", "aarch64-linux-gnu")
    }

    /// Returns the directory of the libraries within a root.
    pub(crate) fn libraries(self) -> String {
        format!("usr/lib/{}", self.triplet())
    }

    pub(crate) fn loader(self) -> &'static str {
        self.choose("ld-linux-x86-64.so.2", "ld-linux-aarch64.so.1")
    }

    /// Returns QEMU's type of machine.
    pub(crate) fn machine(self) -> &'static str {
        self.choose("q35", "virt,gic-version=max")
    }

    pub(crate) fn console(self) -> &'static str {
        self.choose("console=ttyS0", "console=ttyAMA0")
    }

    /// Names an entry of the cache. Hosts of both kinds may share a home directory.
    pub(crate) fn entry(self, name: &str) -> String {
        format!("{}{name}", self.choose("", "arm64-"))
    }

    /// Names an entry that has programs of the host's, which build for this architecture.
    pub(crate) fn built_entry(self, name: &str) -> String {
        self.entry(&format!("{}{name}", if self.is_foreign() { "cross-" } else { "" }))
    }
}
