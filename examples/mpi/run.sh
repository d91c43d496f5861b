#!/usr/bin/env bash
# This script runs four MPI ranks in two containers, each of which has the card of one node. mpirun reaches the second
# container over ssh. Set BASE to build on an image other than debian:13.
set -euo pipefail
job=softefa-mpi-$$
SOFTEFA_FABRIC=$(mktemp -u)
export SOFTEFA_FABRIC

softefa serve &
hub=$!
clean_up() {
	docker rm -f "$job-node0" "$job-node1" >/dev/null || true
	docker network rm "$job" >/dev/null || true
	docker rmi "$job" >/dev/null || true
	kill $hub && wait $hub
	rm -rf "$SOFTEFA_FABRIC"
}
trap clean_up EXIT

docker build -q -t "$job" --build-arg BASE="${BASE:-debian:13}" "$(dirname "$0")"
docker network create --internal "$job"
for node in node0 node1; do
	read -ra cards <<<"$(softefa docker-args --node $node)"
	docker run -d --name "$job-$node" --hostname $node --network "$job" --network-alias $node \
		--read-only --tmpfs /tmp --cap-drop ALL "${cards[@]}" "$job"
done

docker exec "$job-node0" timeout 60 sh -c 'until ssh node1 true 2>/dev/null; do sleep 0.1; done'
docker exec "$job-node0" mpirun --host node0:2,node1:2 --bind-to none --mca pml cm --mca mtl ofi allreduce
softefa status
