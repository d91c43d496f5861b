#!/usr/bin/env bash
# Inside a run of two nodes, this uses ssh as a login shell, with -n, and for a host that is not a node.
set -euo pipefail

echo 'hostname; ibv_devices; bash --login -c "ssh node0 hostname"' | ssh node1
ssh -n node1 'cat; exit 7' <"$0" || echo status $?

mkdir real
printf '#!/bin/sh\necho real "$@"' >real/ssh
chmod +x real/ssh
PATH=${PATH%%:*}:$PWD/real ssh -p 1 elsewhere true
