# shellcheck shell=bash
# This kills the kubelet, the plugin and the hub in turn, beside two pods.

pod one 1
pod two 1
reader=(ib_read_bw -c SRD -x 0 -F -s 4096 --run_infinitely)
# A restart of the kubelet ends every `kubectl exec`, so these go to the background.
inside one sh -c "${reader[*]} >/dev/null 2>&1 &"
await is_listening one 18515
inside two sh -c "${reader[*]} $(address_of one) >/dev/null 2>&1 &"
reads() { softefa status | grep -o ' rdma_read_wrs=[0-9]*'; }
has_moved_from() { now=$(reads) && [ "$now" != "$1" ]; }
await reads
# This prints the host's pid of one of the DaemonSet's containers.
pid_of() {
	local id
	id=$(ctr -n k8s.io containers list -q "labels.\"io.kubernetes.container.name\"==$1")
	ctr -n k8s.io tasks list | grep -F "$id" | grep RUNNING | tr -s ' ' | cut -d' ' -f2
}

restart_kubelet
await pod after-kubelet 1
await has_moved_from "$(reads)"
echo 'the traffic has outlasted the kubelet'

kubectl delete pod after-kubelet --wait=false
kill -KILL "$(pid_of plugin)"
await has_nodes one.default two.default
pod after-plugin 1
await has_moved_from "$(reads)"
echo 'the traffic has outlasted the plugin'

inside two busybox killall ib_read_bw
inside one busybox killall -q ib_read_bw 2>/dev/null || true
kill -KILL "$(pid_of hub)"
await has_nodes after-plugin.default one.default two.default
inside one fi_pingpong -p efa -e rdm -c -I 10 >/dev/null &
await is_listening one 47592
inside two fi_pingpong -p efa -e rdm -c -I 10 "$(address_of one)" >/dev/null
wait $!
