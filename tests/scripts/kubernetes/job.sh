# shellcheck shell=bash
# This runs an MPI job over two pods, and then takes a card and a pod away.

pod worker-1 2
pod worker-0 2 "initContainers: [{name: check, $(container 1 'fi_info -p efa')}], \
hostAliases: [{ip: $(address_of worker-1), hostnames: [worker-1]}]"
pod wide 4
has_nodes wide.default worker-0.default worker-1.default
echo "wide has $(inside wide ibv_devices | grep -c rdmap) cards"

inside worker-0 sh -c "cd /tmp; { until grep -qs 'round 40' log; do sleep 0.1; done; touch stop; } >/dev/null 2>&1 &
	mpirun --host worker-0:2,worker-1:2 --bind-to none --mca pml cm --mca mtl ofi \
		--mca mtl_ofi_provider_include efa --mca mpi_yield_when_idle 1 program >log && tail -n 1 log"
counts() { inside worker-1 busybox sh -c 'cat /sys/class/infiniband/*/ports/1/hw_counters/tx_pkts' | grep -v '^0$'; }
await counts
echo "busybox sees $(inside worker-1 busybox ls /dev/infiniband /sys/class/net/ | xargs)"

rule=$(softefa fault add silent,node=wide.default,card=3)
await has_cards 127
softefa fault clear "$rule"
await has_cards 128

reader=(ib_read_bw -c SRD -x 0 -F --run_infinitely)
inside wide "${reader[@]}" >/dev/null 2>&1 &
await is_listening wide 18515
inside worker-1 "${reader[@]}" "$(address_of wide)" >/dev/null &
peer=$!
is_reading() { softefa status | grep 'worker-1.default -> wide.default'; }
await is_reading
kubectl delete pod wide
wait $peer || echo 'the peer of the deleted pod has failed'
await has_nodes worker-0.default worker-1.default

kubectl apply -f - <<END
apiVersion: v1
kind: Pod
metadata: {name: greedy}
spec: {containers: [{name: job, $(container 33 true)}]}
END
is_refused() { kubectl get pod greedy -o 'jsonpath={.status.message}' | grep 'a pod can have 32'; }
await is_refused
