#!/usr/bin/env bash
# host.sh SCRIPT: as the init of the cluster's namespaces, this starts Kubernetes and softefa, and then reads the script.
# Its settings are open, and fit only a closed network.
set -euo pipefail

if [ -z "${HAS_OWN_ROOT:-}" ]; then
	root=$STACKS/kubernetes-root
	mount --bind "$root" "$root"
	for directory in run tmp var/lib var/log; do mount -t tmpfs none "$root/$directory"; done
	mkdir "$root"/tmp/{old,out}
	mount -t proc proc "$root/proc"
	mount --rbind /sys "$root/sys"
	mount --rbind /dev "$root/dev"
	mount --bind "$STACKS/kubernetes" "$root/opt"
	mount --bind "$STAGE" "$root/mnt"
	mount --bind . "$root/tmp/out"
	pivot_root "$root" "$root/tmp/old"
	exec env -i HAS_OWN_ROOT=1 HOME=/tmp PATH=/opt/bin:/usr/sbin:/usr/bin KUBECONFIG=/run/kubeconfig \
		bash /mnt/scripts/kubernetes/host.sh "$1"
fi
cd /run
umount --lazy /tmp/old
mount --make-rshared /
hostname host1
ip link set lo up
ip link add cni0 up type bridge
ip address add 10.88.0.1/24 dev cni0

mkdir cni
cat >cni/pods.conflist <<'END'
{"cniVersion": "1.0.0", "name": "pods", "plugins": [
  {"type": "bridge", "bridge": "cni0", "isGateway": true, "ipam": {"type": "host-local", "subnet": "10.88.0.0/24"}}]}
END
cat >containerd.toml <<'END'
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:1"
disable_cgroup = true
disable_apparmor = true
restrict_oom_score_adj = true
disable_hugetlb_controller = true
cni = {bin_dir = "/usr/lib/cni", conf_dir = "/run/cni"}
END
cat >kubeconfig <<'END'
clusters: [{name: test, cluster: {server: "https://127.0.0.1:6443", insecure-skip-tls-verify: true}}]
users: [{name: admin, user: {token: open}}]
contexts: [{name: test, context: {cluster: test, user: admin}}]
current-context: test
END
cat >kubelet.yaml <<'END'
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
featureGates: {KubeletInUserNamespace: true}
cgroupsPerQOS: false
enforceNodeAllocatable: []
failSwapOn: false
localStorageCapacityIsolation: false
makeIPTablesUtilChains: false
resolvConf: /run/resolv.conf
volumePluginDir: /run/volume-plugins
address: 10.88.0.1
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: 1Mi}
nodeStatusUpdateFrequency: 2s
authorization: {mode: AlwaysAllow}
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
END
touch resolv.conf
echo open,admin,1,system:masters >tokens
openssl genrsa -out accounts.key 2048 2>/dev/null

start() { "$@" >>"/var/log/$1.log" 2>&1 & }
start_kubelet() { start kubelet --config /run/kubelet.yaml --kubeconfig "$KUBECONFIG" --node-ip 10.88.0.1 && kubelet=$!; }
restart_kubelet() { kill -KILL "$kubelet" && start_kubelet; }
# await COMMAND...: gives up early enough to say what it was waiting for.
await() {
	local deadline=$((SECONDS + ${PATIENCE:-120}))
	until "$@" >/dev/null 2>&1; do
		[ $SECONDS -lt $deadline ] || { echo "gave up on: $*" >&2 && "$@" >&2 && return; return 1; }
		sleep 0.3
	done
}
explain() {
	kubectl get pods -A | tail -n 12
	kubectl get events -A --field-selector type=Warning,reason!=MissingClusterDNS | tail -n 8
	kubectl logs -n softefa daemonset/softefa --all-containers --tail 20
	tail -n 4 /var/log/{containerd,kubelet}.log
}
trap '[ $? = 0 ] || explain >&2' EXIT

start containerd --config containerd.toml
start etcd --data-dir /var/lib/etcd --unsafe-no-fsync
start kube-apiserver --etcd-servers=http://127.0.0.1:2379 --cert-dir=/run/certificates --bind-address=127.0.0.1 \
	--advertise-address=10.88.0.1 --token-auth-file=tokens --service-account-{,signing-}key-file=accounts.key \
	--service-account-issuer=https://kubernetes.default.svc --service-cluster-ip-range=10.96.0.0/24 \
	--disable-admission-plugins=ServiceAccount --kubelet-preferred-address-types=InternalIP
await ctr version
for image in /tmp/out/images/*.tar; do ctr -n k8s.io images import "$image" >/dev/null; done
await kubectl get --raw /readyz
for controller in kube-scheduler kube-controller-manager; do
	start $controller --kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port=0
done
start_kubelet

# These are the manual's commands.
kubectl apply -f /mnt/packaging/kubernetes.yaml
kubectl create secret generic softefa -n softefa --from-literal=key="$(head -c 32 /dev/urandom | base64)"
softefa() { kubectl exec -n softefa daemonset/softefa -c hub -- softefa "$@"; }

has_cards() { [ "$(kubectl get node host1 -o 'jsonpath={.status.allocatable.vpc\.amazonaws\.com/efa}')" = "$1" ]; }
has_nodes() { [ "$(softefa node list | cut -d' ' -f1 | sort | xargs)" = "$*" ]; }
address_of() { kubectl get pod "$1" -o 'jsonpath={.status.podIP}'; }
inside() { kubectl exec "$1" -c job -- "${@:2}"; }
is_listening() { inside "$1" ss -Hltn | grep -q ":$2"; }

# container CARDS COMMAND: describes one that has no privilege.
container() {
	echo "image: 'localhost/job:1', command: [sh, -c, '$2'], resources: {limits: {vpc.amazonaws.com/efa: $1}},
		securityContext: {runAsUser: 1000, allowPrivilegeEscalation: false, capabilities: {drop: [ALL]},
		seccompProfile: {type: RuntimeDefault}}" | tr -d '\t\n'
}

# pod NAME CARDS [SPEC]: starts a pod that runs sshd.
pod() {
	local sshd='exec /usr/sbin/sshd -D -f /dev/null -p 2222 -h /opt/key -o AuthorizedKeysFile=/opt/key.pub -o StrictModes=no'
	kubectl apply -f - <<-END
		apiVersion: v1
		kind: Pod
		metadata: {name: $1}
		spec: {${3:+$3,} terminationGracePeriodSeconds: 1, containers: [{name: job, $(container "$2" "$sshd")}]}
	END
	await is_listening "$1" 2222
	kubectl wait --for=condition=Ready "pod/$1" --timeout=120s >/dev/null
}

await has_cards 128
# shellcheck source=/dev/null
. "/mnt/scripts/kubernetes/$1"
softefa status --json >/tmp/out/report.json
