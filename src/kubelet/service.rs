//! The calls that the kubelet makes to the plugin.

use std::convert::Infallible;
use std::sync::Arc;

use anyhow::Result;
use prost::Message;
use softefa_os::stderr::say;
use tokio::net::UnixListener;
use tokio::sync::{Mutex, MutexGuard, watch};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::{UnixListenerStream, WatchStream};
use tonic::Status;
use tonic::body::Body;
use tonic::server::Grpc;
use tonic::transport::Server;
use tonic_prost::ProstCodec;
use tower::service_fn;

use super::abi::deviceplugin::*;
use super::client::Kubelet;
use super::nodes::PodNodes;
use super::pod::{DeviceId, Devices, Pod};

type Request = hyper::Request<Body>;
type Response = hyper::Response<Body>;

pub const OPTIONS: DevicePluginOptions = DevicePluginOptions { pre_start_required: true };

pub struct Service {
    pub kubelet: Kubelet,
    pub nodes: PodNodes,
    capacity: u16,
    health: watch::Sender<ListAndWatchResponse>,
    /// Whoever acts on a list of pods holds this, so that an older list never undoes the work of a newer.
    turn: Mutex<()>,
}

impl Service {
    pub fn new(kubelet: Kubelet, nodes: PodNodes, capacity: u16) -> Self {
        let service = Self { kubelet, nodes, capacity, health: Default::default(), turn: Mutex::default() };
        service.report_health(&Devices::new());
        service
    }

    pub async fn pods(&self) -> Result<(MutexGuard<'_, ()>, Vec<Pod>)> {
        Ok((self.turn.lock().await, self.kubelet.pods().await?))
    }

    pub fn report_health(&self, dead: &Devices) {
        let device = |id: DeviceId| Device {
            id: id.to_string(),
            health: if dead.contains(&id) { UNHEALTHY } else { HEALTHY }.into(),
        };
        let now = ListAndWatchResponse { devices: (0..self.capacity).map(DeviceId).map(device).collect() };
        self.health.send_if_modified(|reported| std::mem::replace(reported, now) != *reported);
    }

    pub async fn serve(self: Arc<Self>, listener: UnixListener) {
        let route = service_fn(move |request| {
            let this = self.clone();
            async move { Ok::<_, Infallible>(this.answer(request).await) }
        });
        if let Err(error) =
            Server::builder().serve_with_incoming(route, UnixListenerStream::new(listener)).await
        {
            say(format_args!("cannot serve the kubelet: {error}"));
        }
    }

    async fn answer(&self, request: Request) -> Response {
        match request.uri().path() {
            GET_OPTIONS => unary(request, |()| async { Ok(OPTIONS) }).await,
            ALLOCATE => unary(request, |asked| async { self.allocate(asked) }).await,
            PRE_START_CONTAINER => unary(request, |asked| self.pre_start(asked)).await,
            LIST_AND_WATCH => {
                let watch = service_fn(|_: tonic::Request<()>| async {
                    Ok(tonic::Response::new(WatchStream::new(self.health.subscribe()).map(Ok)))
                });
                Grpc::new(ProstCodec::default()).server_streaming(watch, request).await
            }
            method => Status::unimplemented(method).into_http(),
        }
    }

    fn allocate(&self, AllocateRequest { container_requests }: AllocateRequest) -> Result<AllocateResponse> {
        let response = |ContainerAllocateRequest { devices_ids }| {
            let mounts =
                self.nodes.allocate(&DeviceId::parse_all(devices_ids))?.into_iter().map(|it| Mount {
                    container_path: it.in_container.display().to_string(),
                    host_path: it.on_host.display().to_string(),
                    read_only: true,
                });
            Ok(ContainerAllocateResponse { mounts: mounts.collect() })
        };
        Ok(AllocateResponse {
            container_responses: container_requests.into_iter().map(response).collect::<Result<_>>()?,
        })
    }

    async fn pre_start(&self, request: PreStartContainerRequest) -> Result<()> {
        let (_turn, pods) = self.pods().await?;
        self.nodes.start(DeviceId::parse_all(request.devices_ids), &pods)
    }
}

/// The kubelet shows an error among the pod's events.
async fn unary<Asked, Answer, Pending>(request: Request, answer: impl Fn(Asked) -> Pending) -> Response
where
    Asked: Message + Default + 'static,
    Answer: Message + 'static,
    Pending: Future<Output = Result<Answer>>,
{
    let service = service_fn(|asked: tonic::Request<Asked>| {
        let pending = answer(asked.into_inner());
        async {
            pending.await.map(tonic::Response::new).map_err(|it| Status::unknown(format!("softefa: {it:#}")))
        }
    });
    Grpc::new(ProstCodec::default()).unary(service, request).await
}
