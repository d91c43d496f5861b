//! The sets of RDMA software that the tests run on.

use std::path::PathBuf;
use std::{env, fmt};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Stack {
    Host,
    Debian13,
    /// conda-forge's libraries and programs, inside the Debian 13 root.
    Conda,
    /// Images of Debian 12 and 13, on an engine.
    Docker,
}

pub const ALL: [Stack; 3] = [Stack::Host, Stack::Debian13, Stack::Conda];

/// What `tests/setup.sh` has filled.
pub fn directory() -> PathBuf {
    let default = || format!("/var/tmp/softefa-test-stacks-{}", rustix::process::geteuid().as_raw()).into();
    env::var_os("SOFTEFA_TEST_STACKS").map_or_else(default, PathBuf::from)
}

pub fn conda_prefix() -> String {
    directory().join("conda").display().to_string()
}

impl Stack {
    /// Why its cases cannot run.
    pub fn missing(self) -> Option<&'static str> {
        let (recipe, reason) = match self {
            Self::Host => ("host-pyverbs.recipe", "run `make setup`"),
            Self::Debian13 => ("debian13.recipe", "run `make setup`"),
            Self::Conda => ("conda.recipe", "install micromamba, then run `make setup`"),
            Self::Docker => ("docker.ready", "start a Docker engine, then run `make setup`"),
        };
        (!directory().join(recipe).exists()).then_some(reason)
    }

    pub fn root(self) -> PathBuf {
        if self == Self::Host { "/".into() } else { directory().join("debian13") }
    }

    /// The major version.
    pub fn rdma_core(self) -> u32 {
        match self {
            Self::Host => {
                let recipe =
                    std::fs::read_to_string(directory().join("host-pyverbs.recipe")).unwrap_or_default();
                let version = recipe
                    .split_whitespace()
                    .last()
                    .and_then(|version| version.split('.').next()?.parse().ok());
                version.unwrap_or(0)
            }
            Self::Debian13 | Self::Docker => 56,
            Self::Conda => 65,
        }
    }
}

impl fmt::Display for Stack {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}
