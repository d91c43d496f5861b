//! The plugin's calls to the kubelet.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use prost::Message;
use tonic::transport::Endpoint;
use tonic_prost::ProstCodec;

use super::RESOURCE;
use super::abi::deviceplugin::{DevicePluginOptions, REGISTER, RegisterRequest, VERSION};
use super::abi::podresources::{LIST, ListPodResourcesResponse, PodResources};
use super::pod::Pod;

const ENDPOINT: &str = "softefa.sock";
/// The kubelet gives a plugin 30 s to prepare a container.
const PATIENCE: Duration = Duration::from_secs(10);

/// The kubelet's root directory.
pub struct Kubelet(pub PathBuf);

impl Kubelet {
    /// The kubelet removes this when it starts, to make the plugin register again.
    pub fn plugins_socket(&self) -> PathBuf {
        self.0.join("device-plugins").join(ENDPOINT)
    }

    pub async fn register(&self, options: DevicePluginOptions) -> Result<()> {
        let request = RegisterRequest {
            version: VERSION.into(),
            endpoint: ENDPOINT.into(),
            resource_name: RESOURCE.into(),
            options: Some(options),
        };
        call(&self.0.join("device-plugins/kubelet.sock"), REGISTER, request).await
    }

    /// Lists all the pods of this host, including those that have no cards.
    pub async fn pods(&self) -> Result<Vec<Pod>> {
        let listed: ListPodResourcesResponse =
            call(&self.0.join("pod-resources/kubelet.sock"), LIST, ()).await?;
        let pod = |PodResources { name, namespace, containers }| {
            let devices =
                containers.into_iter().flat_map(|it| it.devices).filter(|it| it.resource_name == RESOURCE);
            Pod::new(&name, &namespace, devices.flat_map(|it| it.device_ids))
        };
        Ok(listed.pod_resources.into_iter().map(pod).collect())
    }
}

async fn call<T: Message + Default + 'static>(
    socket: &Path,
    method: &'static str,
    request: impl Message + 'static,
) -> Result<T> {
    let attempt = async {
        let endpoint = Endpoint::from_shared(format!("unix://{}", socket.display()))?.timeout(PATIENCE);
        let mut client = tonic::client::Grpc::new(endpoint.connect().await?);
        client.ready().await?;
        let response = client.unary(tonic::Request::new(request), method.try_into()?, ProstCodec::default());
        anyhow::Ok(response.await?.into_inner())
    };
    attempt.await.with_context(|| format!("cannot call the kubelet at {}", socket.display()))
}
