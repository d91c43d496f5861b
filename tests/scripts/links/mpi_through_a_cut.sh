#!/usr/bin/env bash
# mpi_through_a_cut.sh PROGRAM: under three_hosts.sh, runs an MPI job while the third host is cut off and comes back.
set -euo pipefail

await_rounds() {
	local goal=$(($(wc -l <rounds) + 40))
	until (($(wc -l <rounds) > goal)); do
		kill -0 "$job"
		sleep 0.1
	done
}

for host in 3 1 2; do
	serve $host --fault timeout=10min &
	on $host softefa status --wait 0.5 >/dev/null 2>&1 || true
done
for host in 1 2 3; do on $host softefa status --wait 60; done

# mpirun keeps its capabilities, since its agent needs them to enter the other hosts.
export SHELL=/bin/bash
nsenter --target "$(cat host1.pid)" --net --uts env SOFTEFA_FABRIC="$PWD/host1" \
	softefa run --node gpu1 --report report.json -- \
	mpirun --host 10.1.0.1:2,10.1.0.2:2,10.1.0.3:2 --bind-to none --prtemca plm_ssh_agent "$SCRIPTS/links/mpi_agent.sh" \
	--prtemca plm_ssh_no_tree_spawn 1 --prtemca prte_if_include eth1 --mca pml cm --mca mtl ofi --mca btl self \
	setpriv --ambient-caps=-all --inh-caps=-all "$1" >rounds &
job=$!
sleep 0.1
await_rounds

cut_off 3
until on 1 softefa status | grep 'no link with 10.2.0.3'; do sleep 0.1; done
until on 3 softefa status | grep 'no link with 10.2.0.1'; do sleep 0.1; done
heal 3
await_rounds
touch stop
wait $job
