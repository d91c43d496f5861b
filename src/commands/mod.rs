//! One module for each command, with its own arguments.

pub mod attach;
pub mod conformance;
pub mod device_plugin;
pub mod doctor;
pub mod explore;
pub mod fault;
pub mod instances;
pub mod manual;
pub mod node;
pub mod pair;
pub mod run;
pub mod serve;
pub mod status;
pub mod top;
pub mod vfio_user;
pub mod vm;
