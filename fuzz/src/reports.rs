//! What the card tells its user. The operands are hostile, and the messages do arithmetic on them.

use softefa_device_model::abi::Status;

use crate::bench::Machine;

pub fn check(machine: &Machine) {
    for violation in machine.warnings.take() {
        assert!(!violation.to_string().is_empty());
    }
    for failure in machine.failures.take() {
        assert!(!failure.to_string().is_empty() && failure.cause.status() != Status::Ok);
    }
}
