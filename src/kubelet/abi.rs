//! The messages of the kubelet's two APIs, with only the fields that softefa uses.

/// `k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1/api.proto` defines these, and `constants.go` the texts.
pub mod deviceplugin {
    use prost::Message;

    pub const VERSION: &str = "v1beta1";
    pub const HEALTHY: &str = "Healthy";
    pub const UNHEALTHY: &str = "Unhealthy";

    pub const REGISTER: &str = "/v1beta1.Registration/Register";
    pub const GET_OPTIONS: &str = "/v1beta1.DevicePlugin/GetDevicePluginOptions";
    pub const LIST_AND_WATCH: &str = "/v1beta1.DevicePlugin/ListAndWatch";
    pub const ALLOCATE: &str = "/v1beta1.DevicePlugin/Allocate";
    pub const PRE_START_CONTAINER: &str = "/v1beta1.DevicePlugin/PreStartContainer";

    #[derive(Message)]
    pub struct DevicePluginOptions {
        #[prost(bool, tag = "1")]
        pub pre_start_required: bool,
    }

    #[derive(Message)]
    pub struct RegisterRequest {
        #[prost(string, tag = "1")]
        pub version: String,
        #[prost(string, tag = "2")]
        pub endpoint: String,
        #[prost(string, tag = "3")]
        pub resource_name: String,
        #[prost(message, optional, tag = "4")]
        pub options: Option<DevicePluginOptions>,
    }

    #[derive(Clone, PartialEq, Message)]
    pub struct ListAndWatchResponse {
        #[prost(message, repeated, tag = "1")]
        pub devices: Vec<Device>,
    }

    #[derive(Clone, PartialEq, Message)]
    pub struct Device {
        #[prost(string, tag = "1")]
        pub id: String,
        #[prost(string, tag = "2")]
        pub health: String,
    }

    #[derive(Message)]
    pub struct AllocateRequest {
        #[prost(message, repeated, tag = "1")]
        pub container_requests: Vec<ContainerAllocateRequest>,
    }

    #[derive(Message)]
    pub struct ContainerAllocateRequest {
        #[prost(string, repeated, tag = "1")]
        pub devices_ids: Vec<String>,
    }

    pub type PreStartContainerRequest = ContainerAllocateRequest;

    #[derive(Message)]
    pub struct AllocateResponse {
        #[prost(message, repeated, tag = "1")]
        pub container_responses: Vec<ContainerAllocateResponse>,
    }

    #[derive(Message)]
    pub struct ContainerAllocateResponse {
        #[prost(message, repeated, tag = "2")]
        pub mounts: Vec<Mount>,
    }

    #[derive(Message)]
    pub struct Mount {
        #[prost(string, tag = "1")]
        pub container_path: String,
        #[prost(string, tag = "2")]
        pub host_path: String,
        #[prost(bool, tag = "3")]
        pub read_only: bool,
    }
}

/// `k8s.io/kubelet/pkg/apis/podresources/v1/api.proto` defines these.
pub mod podresources {
    use prost::Message;

    pub const LIST: &str = "/v1.PodResourcesLister/List";

    #[derive(Message)]
    pub struct ListPodResourcesResponse {
        #[prost(message, repeated, tag = "1")]
        pub pod_resources: Vec<PodResources>,
    }

    #[derive(Message)]
    pub struct PodResources {
        #[prost(string, tag = "1")]
        pub name: String,
        #[prost(string, tag = "2")]
        pub namespace: String,
        #[prost(message, repeated, tag = "3")]
        pub containers: Vec<ContainerResources>,
    }

    #[derive(Message)]
    pub struct ContainerResources {
        #[prost(message, repeated, tag = "2")]
        pub devices: Vec<ContainerDevices>,
    }

    #[derive(Message)]
    pub struct ContainerDevices {
        #[prost(string, tag = "1")]
        pub resource_name: String,
        #[prost(string, repeated, tag = "2")]
        pub device_ids: Vec<String>,
    }
}
