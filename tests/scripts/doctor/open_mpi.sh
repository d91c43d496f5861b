#!/usr/bin/env bash
# This examines an MPI program twice: with Open MPI set to use libfabric, and with a file that excludes it.
set -euo pipefail

echo 'int main(void) { return 0; }' >main.c
mpicc -Wl,--no-as-needed main.c
OMPI_MCA_mtl=ofi softefa doctor ./a.out >&2
mkdir ~/.openmpi
echo 'mtl = ^ofi' >~/.openmpi/mca-params.conf
softefa doctor ./a.out
