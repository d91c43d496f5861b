#!/usr/bin/env bash
# with_slurm.sh PREFIX COMMAND...: starts a Slurm with the hosts PREFIX0 to PREFIX3, and runs the command.
# The daemons end with the sandbox. With OWN_SHM set, each host has a /dev/shm of its own.
set -euo pipefail

prefix=$1
shift
state=$(mktemp -d)
export SLURM_CONF=$state/slurm.conf
echo CgroupPlugin=disabled >"$state/cgroup.conf"
cat >"$SLURM_CONF" <<END
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=$(id -un)
SlurmdUser=$(id -un)
AuthType=auth/none
CredType=cred/none
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MessageTimeout=100
SlurmdParameters=config_overrides
StateSaveLocation=$state
SlurmctldPidFile=$state/slurmctld.pid
SlurmdPidFile=$state/%n.pid
SlurmdSpoolDir=$state/%n
NodeName=${prefix}[0-3] NodeHostname=localhost NodeAddr=127.0.0.1 Port=[17000-17003] CPUs=4
PartitionName=all Nodes=ALL Default=YES
END

apart=()
[ -z "${OWN_SHM:-}" ] || apart=(unshare --user --map-current-user --keep-caps --mount sh -c
	'mount -t tmpfs none /dev/shm && exec setpriv --ambient-caps=-all --inh-caps=-all "$@"' -)

trap '[ $? = 0 ] || tail "$state"/*.log >&2' EXIT
slurmctld -D >"$state/slurmctld.log" 2>&1 &
for host in "$prefix"{0..3}; do
	mkdir "$state/$host"
	"${apart[@]}" slurmd -D -N "$host" >"$state/$host.log" 2>&1 &
done
until [ "$(sinfo -h -t idle -o %D)" = 4 ]; do
	[ "$(jobs -r | wc -l)" = 5 ]
	sleep 0.2
done
"$@"
