//! A stack is one of the sets of RDMA software that the tests run on.

use std::path::PathBuf;
use std::{env, fmt};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Stack {
    /// This is the machine's own packages.
    Host,
    /// This is a Debian 13 root.
    Debian13,
    /// This is conda-forge's libraries and programs, inside the Debian 13 root.
    Conda,
    /// conda-forge's MPICH, on the same libfabric and rdma-core and inside the same root.
    Mpich,
    /// conda-forge's MVAPICH, likewise. Its package has OSU's benchmarks.
    Mvapich,
    /// conda-forge's Python, on the same libfabric and rdma-core, with the wheels of NIXL and Mooncake.
    Ml,
    /// conda-forge's Intel MPI, with its own libfabric. Only the whole matrix has this and the next four.
    Impi,
    /// conda-forge's PyTorch, for torchrun.
    Torch,
    /// conda-forge's Go.
    Go,
    /// This is another Debian 13 root, with Slurm.
    Slurm,
    /// conda-forge's Kubernetes, inside a Debian 13 root with containerd, etcd and promtool.
    Kubernetes,
    /// This is a Docker engine with images of Debian 12 and 13.
    Docker,
}

pub const ALL: [Stack; 3] = [Stack::Host, Stack::Debian13, Stack::Conda];

/// `make check` sets this variable to leave out the suite and the benchmarks, which need the stacks.
pub fn are_left_out() -> bool {
    let left_out = env::var("SOFTEFA_TEST_MATRIX").as_deref() == Ok("none");
    if left_out {
        eprintln!("SOFTEFA_TEST_MATRIX=none leaves these cases out; `make test` runs them");
    }
    left_out
}

/// Returns the directory that `tests/setup.sh` has filled.
pub fn directory() -> PathBuf {
    let default = || format!("/var/tmp/softefa-test-stacks-{}", rustix::process::geteuid().as_raw()).into();
    env::var_os("SOFTEFA_TEST_STACKS").map_or_else(default, PathBuf::from)
}

pub fn conda_prefix() -> String {
    directory().join("conda").display().to_string()
}

impl Stack {
    /// Says what to do if the stack has not been set up.
    pub fn missing(self) -> Option<&'static str> {
        const LARGE: &str = "install micromamba, then run `SOFTEFA_TEST_MATRIX=full make setup`";
        let (recipe, reason) = match self {
            Self::Host => ("host-pyverbs.recipe", "run `make setup`"),
            Self::Debian13 => ("debian13.recipe", "run `make setup`"),
            Self::Conda => ("conda.recipe", "install micromamba, then run `make setup`"),
            Self::Mpich => ("mpich.recipe", "install micromamba, then run `make setup`"),
            Self::Mvapich => ("mvapich.recipe", "install micromamba, then run `make setup`"),
            Self::Ml => ("ml.recipe", "install micromamba, then run `make setup`"),
            Self::Impi => ("impi.recipe", LARGE),
            Self::Torch => ("torch.recipe", LARGE),
            Self::Go => ("go.recipe", LARGE),
            Self::Slurm => ("slurm.recipe", LARGE),
            Self::Kubernetes => ("kubernetes.recipe", LARGE),
            Self::Docker => ("docker.ready", "start a Docker engine, then run `make setup`"),
        };
        (!directory().join(recipe).exists()).then_some(reason)
    }

    /// Returns the directory of its conda environment, if it has one.
    pub fn prefix(self) -> Option<String> {
        let is_conda = !matches!(self, Self::Host | Self::Debian13 | Self::Slurm | Self::Docker);
        is_conda.then(|| directory().join(self.to_string()).display().to_string())
    }

    pub fn root(self) -> PathBuf {
        match self {
            Self::Host => "/".into(),
            Self::Slurm => directory().join("slurm"),
            Self::Kubernetes => directory().join("kubernetes-root"),
            _ => directory().join("debian13"),
        }
    }

    /// Returns the major version of the stack's rdma-core.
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
            Self::Debian13 | Self::Torch | Self::Go | Self::Slurm | Self::Kubernetes | Self::Docker => 56,
            Self::Conda | Self::Mpich | Self::Mvapich | Self::Ml | Self::Impi => 65,
        }
    }
}

impl fmt::Display for Stack {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}
