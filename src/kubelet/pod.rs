//! A pod, as far as softefa knows it: the name of its node, and the devices that the kubelet has given it.

use std::collections::BTreeSet;
use std::fmt;

use az::WrappingAs;
use serde::{Deserialize, Serialize};
use softefa_fabric::telemetry::fingerprint;
use softefa_fabric::topology::NodeName;

/// No pod's name has an underscore.
const UNLISTED: &str = "init_";
/// This leaves room for a hash in a node's name.
const LONGEST_STEM: usize = 54;

/// One of the devices that the plugin advertises. It is only a count, until a pod has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct DeviceId(pub u16);

/// The lowest stands for the first card of the pod's node, and so on.
pub type Devices = BTreeSet<DeviceId>;

impl DeviceId {
    pub fn parse_all(ids: impl IntoIterator<Item = String>) -> Devices {
        ids.into_iter().filter_map(|id| id.strip_prefix("softefa-")?.parse().ok().map(Self)).collect()
    }
}

impl fmt::Display for DeviceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "softefa-{}", self.0)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pod {
    pub node: NodeName,
    pub devices: Devices,
}

impl Pod {
    pub fn new(name: &str, namespace: &str, devices: impl IntoIterator<Item = String>) -> Self {
        let whole = format!("{name}.{namespace}");
        let node = whole.parse().unwrap_or_else(|_| hashed(&format!("{whole:.LONGEST_STEM$}_"), &whole));
        Self { node, devices: DeviceId::parse_all(devices) }
    }

    /// The kubelet does not list the devices that only an init container has.
    pub fn unlisted(devices: Devices) -> Self {
        Self { node: hashed(UNLISTED, std::time::SystemTime::now()), devices }
    }

    pub fn is_unlisted(&self) -> bool {
        self.node.as_str().starts_with(UNLISTED)
    }
}

fn hashed(stem: &str, value: impl std::hash::Hash) -> NodeName {
    let hash: u32 = fingerprint(value).wrapping_as();
    format!("{stem}{hash:08x}").parse().expect("Kubernetes allows fewer characters than a node's name does")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pods_with_long_names_get_different_nodes() {
        let node = |name: &str| Pod::new(name, "default", []).node.to_string();
        assert_eq!(node("worker-0"), "worker-0.default");
        let [one, other] = ["a", "b"].map(|end| node(&("w".repeat(252) + end)));
        assert!(one != other && one.starts_with(&"w".repeat(54)));
    }
}
