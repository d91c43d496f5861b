//! The device plugin, which gives the pods of one Kubernetes host their cards.
//!
//! It is an ordinary client of the host's hub, so no running pod notices when it restarts.

mod abi;
mod client;
mod nodes;
mod pod;
mod service;

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use softefa_fabric::control::Client;
use softefa_fabric::topology::FabricDir;
use softefa_os::stderr::say;
use tokio::net::UnixListener;
use tokio::task::JoinHandle;

use self::client::Kubelet;
use self::nodes::PodNodes;
use self::service::Service;
use crate::containers::NodeOptions;

/// AWS's own plugin advertises this name.
const RESOURCE: &str = "vpc.amazonaws.com/efa";
const INTERVAL: Duration = Duration::from_millis(500);
/// A kubelet that has just started may list no pods for this long, although they are running.
const KUBELET_START_UP: Duration = Duration::from_secs(30);

struct Registration {
    server: JoinHandle<()>,
    made_at: Instant,
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.server.abort();
    }
}

pub struct Plugin {
    service: Arc<Service>,
    registration: Option<Registration>,
}

impl Plugin {
    pub fn new(kubelet: PathBuf, fabric: FabricDir, options: NodeOptions, capacity: u16) -> Self {
        let service = Service::new(Kubelet(kubelet), PodNodes { fabric, options }, capacity);
        Self { service: service.into(), registration: None }
    }

    /// Serves until `should_stop`. The kubelet and the hub may come and go meanwhile.
    pub async fn run(mut self, mut should_stop: impl FnMut() -> bool) {
        let mut last_problem = None;
        while !should_stop() {
            let problem = self.step().await.err().map(|error| format!("{error:#}"));
            problem.iter().filter(|_| problem != last_problem).for_each(say);
            last_problem = problem;
            tokio::time::sleep(INTERVAL).await;
        }
        if self.registration.is_some() {
            let _ = fs::remove_file(self.service.kubelet.plugins_socket());
        }
    }

    async fn step(&mut self) -> Result<()> {
        let registration =
            self.registration.take().filter(|_| self.service.kubelet.plugins_socket().exists());
        let registration = match registration {
            Some(registration) => registration,
            None => self.register().await?,
        };
        let is_new = self.registration.insert(registration).made_at.elapsed() < KUBELET_START_UP;
        let (_turn, pods) = self.service.pods().await?;
        let nodes = &self.service.nodes;
        let mut client = Client::connect(&nodes.fabric)?;
        self.service.report_health(&nodes.dead_devices(&mut client)?);
        if pods.is_empty() && is_new { Ok(()) } else { nodes.reconcile(&mut client, &pods) }
    }

    async fn register(&self) -> Result<Registration> {
        let socket = self.service.kubelet.plugins_socket();
        let _ = fs::remove_file(&socket);
        let listener =
            UnixListener::bind(&socket).with_context(|| format!("cannot listen on {}", socket.display()))?;
        let registration = Registration {
            server: tokio::spawn(self.service.clone().serve(listener)),
            made_at: Instant::now(),
        };
        self.service.kubelet.register(service::OPTIONS).await?;
        say(format_args!("the kubelet has registered {RESOURCE}"));
        Ok(registration)
    }
}
