#!/usr/bin/env bash
# with_and_without_ucx_hooks.sh COMMAND...: runs an MPI job whose ranks are on one node, first with UCX's memory hooks.
set -euo pipefail

export FI_EFA_ENABLE_SHM_TRANSFER=0
UCX_MEM_EVENTS=yes "$@"
UCX_MEM_EVENTS=no "$@"
