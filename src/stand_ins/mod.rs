//! What stands in for other software: libraries, and the programs that `softefa` acts as under their names.

pub mod gpus;
pub mod nvidia_smi;
pub mod ssh;
