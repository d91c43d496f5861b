#!/usr/bin/env bash
# transcripts.sh PROGRAM VM_OPTION...: fails unless the program prints the same on the shim and on the kernel.
set -euo pipefail

softefa run --require-traffic -- "$1" >shim
# The guest's root has CAP_NET_RAW, and the sandbox's user has not.
softefa vm --require-traffic "${@:2}" -- setpriv --bounding-set=-all --inh-caps=-all "$1" >kernel
diff shim kernel
[ "$(wc -l <kernel)" -gt 1000 ]
tail -n 1 kernel
