#!/usr/bin/env bash
# This runs a pair with each program in a user namespace. It runs outside the sandbox, so it makes its own network.
set -euo pipefail

privileged=()
[ $UID = 0 ] || privileged=(unshare -c --keep-caps)
"${privileged[@]}" unshare -n sh -ec 'ip link set lo up; "$@"' - \
	softefa pair --report report.json -- unshare -U ib_send_bw -c SRD -x 0 -F -s 64 -n 100
