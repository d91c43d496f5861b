//! The fix for the case in hand. Where there is none, a finding has the usual fix of its kind.

use super::admin::AdminError;
use super::completion::{AccessError, FailedWr, Nak, WcError, WrKind};
use crate::abi::{Operation, QpState};
use crate::profile::{Profile, Resource};

impl FailedWr {
    /// `by_library` says that a library made the QP, so that the program may never have called a verb.
    pub fn fix(&self, by_library: bool) -> Option<String> {
        let operation = match self.subject {
            WrKind::Receive => None,
            WrKind::Request { operation, .. } => operation,
        };
        Some(match self.cause {
            WcError::Access(_) | WcError::Rejected(Nak::Access(_))
                if matches!(self.subject, WrKind::Request { length: 0, .. }) =>
            {
                "EFA checks the keys and addresses of an empty request too, so point it into an MR".into()
            }
            WcError::QpDestroyed => {
                "poll a QP's completions before destroying it, or drain its CQ afterwards and \
                 ignore the errors"
                    .into()
            }
            WcError::Access(error) => local_fix(error, by_library)?,
            WcError::Rejected(Nak::Access(error)) => remote_fix(error, operation, by_library)?,
            WcError::TooLong { limit, .. } if operation == Some(Operation::Send) => {
                format!("split the message into sends of at most {limit} bytes, which is the MTU")
            }
            WcError::TooLong { limit, .. } => {
                format!("split it into requests of at most {limit} bytes, which is max_rdma_size")
            }
            WcError::ReceiveTooShort { length, .. }
            | WcError::Rejected(Nak::ReceiveTooShort { length, .. }) => format!(
                "post receives of at least {length} bytes; SRD keeps no order, so any message may take any \
                 receive"
            ),
            WcError::Rejected(Nak::ReceiverNotReady) if by_library => {
                "have the peer post receives and poll its CQ; libfabric's `efa` fabric posts its own \
                 receives only when it is polled"
                    .into()
            }
            WcError::Rejected(nak) | WcError::Aborted(nak) => match nak {
                Nak::QpNotReceiving(QpState::Err) => "look for what put the destination in ERR".into(),
                Nak::QpNotReceiving(_) => {
                    "move the destination to RTR before it gives out its address".into()
                }
                Nak::WrongTransport(_) => "give both QPs the same transport".into(),
                Nak::NoSuchQp(_) if by_library => {
                    "look for why the peer ended or closed its endpoint; have it wait until all are done"
                        .into()
                }
                Nak::NoSuchQp(qp) => {
                    format!("check that the peer sent the number of {qp}, and keeps it until all are done")
                }
                Nak::NodeGone => "treat the peer as a terminated instance, and stop sending to it".into(),
                Nak::HubGone => "keep the hub running until its programs have ended".into(),
                _ => return None,
            },
            _ => return None,
        })
    }
}

fn local_fix(error: AccessError, by_library: bool) -> Option<String> {
    let lkey = if by_library { "lkey (libfabric's desc)" } else { "lkey" };
    Some(match error {
        AccessError::OutOfBounds { address, length, iova, size, .. } => {
            match needed_size(address, length, iova, size) {
                Some(needed) => format!("register at least {needed} bytes, or shorten the request"),
                None => format!("give the {lkey} of the MR that holds this buffer"),
            }
        }
        AccessError::UnknownKey(_) => format!("give the {lkey} of an MR that is registered on this card"),
        AccessError::Deregistered { .. } => {
            "keep an MR registered until its requests and receives have completed".into()
        }
        AccessError::Forbidden(_) if by_library => {
            "register the buffer with IBV_ACCESS_LOCAL_WRITE (libfabric's FI_RECV or FI_READ)".into()
        }
        AccessError::Forbidden(_) => "register the buffer with IBV_ACCESS_LOCAL_WRITE".into(),
        _ => return None,
    })
}

fn remote_fix(error: AccessError, operation: Option<Operation>, by_library: bool) -> Option<String> {
    Some(match error {
        AccessError::OutOfBounds { address, length, iova, size, .. } => {
            match needed_size(address, length, iova, size) {
                Some(needed) => {
                    format!("have the target register at least {needed} bytes, or stay within its {size}")
                }
                None if address < size => format!(
                    "{address:#x} looks like an offset; add the MR's address at the target, {iova:#x}{}",
                    if by_library { " (libfabric's FI_MR_VIRT_ADDR)" } else { "" }
                ),
                None => "give an address and an rkey that the target sent for the same MR".into(),
            }
        }
        AccessError::UnknownKey(_) => "give the rkey that the target sent for this card".into(),
        AccessError::Deregistered { .. } => {
            "have the target keep the MR registered until it hears that its peers are done".into()
        }
        AccessError::ForeignKey(_) => "have the target register the memory in the PD of its QP".into(),
        AccessError::Forbidden(_) => {
            let right = if operation == Some(Operation::Read) { "REMOTE_READ" } else { "REMOTE_WRITE" };
            let in_libfabric = if by_library { format!(" (libfabric's FI_{right})") } else { String::new() };
            format!("have the target register the memory with IBV_ACCESS_{right}{in_libfabric}")
        }
        _ => return None,
    })
}

/// Returns the size at which an MR would hold a buffer that starts within it or at its end.
fn needed_size(address: u64, length: u32, iova: u64, size: u64) -> Option<u64> {
    address.checked_sub(iova).filter(|&offset| offset <= size)?.checked_add(length.into())
}

impl AdminError {
    /// `instance` is the name of the node's instance type, if it has one.
    pub fn fix(&self, profile: &Profile, instance: Option<&str>) -> Option<String> {
        Some(match *self {
            Self::Unsupported(feature) => format!(
                "the cards of {} have no {feature}; ask efadv_query_device first, or choose another type \
                 with --instance",
                instance.unwrap_or("this node")
            ),
            // A process runs out of these numbers by itself only if it has them all.
            Self::Exhausted(
                resource @ (Resource::Pd | Resource::Cq | Resource::Ah | Resource::EventCounter),
            ) => format!(
                "the card has {} {resource}, and this process holds them all; {}",
                profile.limit(resource),
                cure_for_shortage(resource)
            ),
            _ => return None,
        })
    }
}

/// Says how to need less of a resource.
pub fn cure_for_shortage(resource: Resource) -> &'static str {
    match resource {
        Resource::Page => "use huge pages (MAP_HUGETLB), which count as one page each, or register less",
        Resource::Uar => "open each device once in a process, and share the context",
        Resource::Qp => "one SRD QP reaches every peer, so share QPs, or use more cards or nodes",
        Resource::Mr => "register larger buffers once, and deregister those that are done with",
        _ => "share them, and destroy those that are done with",
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::abi::Key;

    fn miss(address: u64) -> AccessError {
        AccessError::OutOfBounds { key: Key(1), address, length: 8, iova: 0x7000, size: 64 }
    }

    #[test]
    fn a_buffer_that_is_too_long_gets_the_size_that_would_hold_it() {
        assert!(local_fix(miss(0x703c), false).unwrap().starts_with("register at least 68 bytes"));
    }

    #[test]
    fn a_buffer_that_is_elsewhere_needs_another_key() {
        assert!(local_fix(miss(0x9000), false).unwrap().starts_with("give the lkey"));
    }

    #[test]
    fn a_small_remote_address_is_taken_for_an_offset() {
        assert!(remote_fix(miss(0x10), None, false).unwrap().starts_with("0x10 looks like an offset"));
    }
}
