//! Keeps one node for each pod that has cards.
//!
//! The kubelet asks for a container's mounts before it says which pod that is. So the mounts are symbolic links,
//! which are made just before the container starts. All state is in files, and so outlasts the plugin:
//!
//! ```text
//! FABRIC/kubelet/pods/NODE              the pod that has this node
//! FABRIC/kubelet/mounts/DEVICE/INDEX    a mount of the container that has this as its lowest device
//! ```

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use az::SaturatingAs;
use softefa_fabric::control::Client;
use softefa_fabric::topology::{FabricDir, MAX_CARDS_PER_NODE, NodeName};
use softefa_os::public_files::{make_public_directory, write_public_file};

use super::RESOURCE;
use super::pod::{DeviceId, Devices, Pod};
use crate::containers::{Mount, NodeOptions};
use crate::scratch::entries;

/// Nothing shows when an init container has ended, so its idle node stays this long.
const UNLISTED_LIFE: Duration = Duration::from_secs(600);

pub struct PodNodes {
    pub fabric: FabricDir,
    pub options: NodeOptions,
}

fn check_count(devices: &Devices) -> Result<()> {
    let count = devices.len();
    ensure!(
        count <= MAX_CARDS_PER_NODE,
        "a pod can have {MAX_CARDS_PER_NODE} of {RESOURCE}, and this asks for {count}"
    );
    Ok(())
}

impl PodNodes {
    fn records(&self) -> PathBuf {
        self.fabric.path().join("kubelet/pods")
    }

    fn record(&self, pod: &Pod) -> PathBuf {
        self.records().join(pod.node.as_str())
    }

    fn links(&self, device: DeviceId) -> PathBuf {
        self.fabric.path().join("kubelet/mounts").join(device.to_string())
    }

    fn recorded(&self) -> Vec<Pod> {
        entries(&self.records())
            .filter_map(|path| serde_json::from_slice(&fs::read(path).ok()?).ok())
            .collect()
    }

    fn mounts_of(&self, node: &NodeName) -> impl Iterator<Item = Mount> {
        self.options.mounts(&self.fabric, node, self.options.gpus)
    }

    /// Returns the mounts of a container that has these devices. They lead nowhere until [`Self::start`].
    pub fn allocate(&self, devices: &Devices) -> Result<Vec<Mount>> {
        check_count(devices)?;
        let links = self.links(*devices.first().context("the devices are not softefa's")?);
        let link = |(index, mount): (usize, Mount)| Mount { on_host: links.join(index.to_string()), ..mount };
        Ok(self.mounts_of(&NodeName::numbered(0)).enumerate().map(link).collect())
    }

    /// Prepares for a container that has these devices, in one of the `pods`.
    pub fn start(&self, devices: Devices, pods: &[Pod]) -> Result<()> {
        let links = self.allocate(&devices)?;
        let listed = pods.iter().find(|pod| !pod.devices.is_disjoint(&devices)).cloned();
        let pod = listed.unwrap_or_else(|| Pod::unlisted(devices));
        self.provide(&mut Client::connect(&self.fabric)?, &pod)?;
        for (Mount { on_host: link, .. }, Mount { on_host: target, .. }) in
            links.iter().zip(self.mounts_of(&pod.node))
        {
            let _ = fs::remove_file(link);
            link.parent().map_or(Ok(()), make_public_directory).and_then(|()| symlink(target, link))?;
        }
        Ok(())
    }

    fn provide(&self, client: &mut Client, pod: &Pod) -> Result<()> {
        check_count(&pod.devices)?;
        // A StatefulSet gives its next pod the same name.
        if let Some(earlier) = self.recorded().iter().find(|it| it.node == pod.node && *it != pod) {
            self.remove(client, earlier)?;
        }
        write_public_file(&self.record(pod), serde_json::to_vec(pod)?)?;
        let mut options = self.options.clone();
        options.spec.cards = Some(pod.devices.len().saturating_as());
        options.prepare(&self.fabric, client, &pod.node).map(drop)
    }

    fn remove(&self, client: &mut Client, pod: &Pod) -> Result<()> {
        if client.nodes()?.iter().any(|it| it.name == pod.node && it.host.is_none()) {
            client.remove_node(&pod.node)?;
        }
        Ok(fs::remove_file(self.record(pod))?)
    }

    /// Removes the nodes of pods that have gone, and makes again those that a new hub lacks.
    pub fn reconcile(&self, client: &mut Client, pods: &[Pod]) -> Result<()> {
        let nodes = client.nodes()?;
        for pod in self.recorded() {
            let node = nodes.iter().find(|it| it.name == pod.node);
            let age = self.record(&pod).metadata()?.modified()?.elapsed().unwrap_or_default();
            let is_wanted = pods.contains(&pod) || pod.is_unlisted() && age < UNLISTED_LIFE;
            match node {
                None if is_wanted => self.provide(client, &pod)?,
                // A pod that is deleted by force leaves the list before its processes end.
                Some(node) if is_wanted || node.host.is_none() && node.processes > 0 => {}
                _ => self.remove(client, &pod)?,
            }
        }
        let held: Vec<_> =
            self.recorded().into_iter().flat_map(|it| it.devices).map(|it| self.links(it)).collect();
        let mut unused = entries(&self.fabric.path().join("kubelet/mounts")).filter(|it| !held.contains(it));
        Ok(unused.try_for_each(fs::remove_dir_all)?)
    }

    /// Returns the devices whose cards a rule has killed.
    pub fn dead_devices(&self, client: &mut Client) -> Result<Devices> {
        let rules = client.rules()?;
        let of_pod = |Pod { node, devices }| {
            let rules = &rules;
            let is_dead = move |(card, _): &(usize, _)| rules.iter().any(|it| it.has_killed((&node, *card)));
            devices.into_iter().enumerate().filter(is_dead).map(|(_, device)| device)
        };
        Ok(self.recorded().into_iter().flat_map(of_pod).collect())
    }
}
