# shellcheck shell=bash
# This runs 200 pods, a few at a time, and lists what is left of them.

left() { find /var/lib/softefa/fabric/{kubelet/*,softefa-hub/{mounts,nodes,shims}} -mindepth 1 -maxdepth 1 ! -name library ! -name '.*' -printf '%p\n'; }
descriptors() { find "/proc/$(pgrep -f '^softefa serve')/fd" -type l | wc -l; }
before=$(descriptors)
kubectl apply -f - <<END
apiVersion: batch/v1
kind: Job
metadata: {name: many}
spec:
  completions: 200
  parallelism: 6
  backoffLimit: 0
  template: {spec: {restartPolicy: Never, containers: [{name: job, $(container 1 'ibv_devinfo | grep PORT_ACTIVE')}]}}
END
kubectl wait --for=jsonpath='{.status.conditions[0].status}'=True job/many --timeout=500s
echo "$(kubectl get job many -o 'jsonpath={.status.succeeded}') pods have succeeded"
await has_nodes
is_clean() { ! left | grep . && [ "$(descriptors)" -le "$before" ]; }
await is_clean
