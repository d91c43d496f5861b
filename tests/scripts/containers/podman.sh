#!/usr/bin/env bash
# This gives Podman the CDI device of node1. Podman reads specs only from the system's directories, so it gets a private /run.
set -euo pipefail
. "$SCRIPTS/containers/lib.sh"

softefa cdi --fabric fab >efa.json
as_root=()
[ $UID = 0 ] || as_root=(sudo)
"${as_root[@]}" unshare --mount sh -ec 'mount -t tmpfs tmpfs /run; mkdir /run/cdi; cp efa.json /run/cdi; "$@"' - \
	podman --root /run/podman --storage-driver vfs --cgroup-manager cgroupfs --events-backend none run --rm \
	--ulimit nofile=1024 --ulimit nproc=1024 --network none --user 1234 --cap-drop all --device softefa.dev/efa=node1 \
	--rootfs "$STACKS/debian12:O" cat /sys/class/infiniband/rdmap79s0/ports/1/gids/0
write_report
