#!/usr/bin/env bash
# batch.sh WORD...: runs `softefa run --slurm` with these words as a job on three hosts, and shows its output.
set -euo pipefail

printf '#!/bin/bash\nsoftefa run --slurm --report report.json %s\n' "${*@Q}" >job
status=0
TMPDIR=/dev/shm sbatch --quiet --wait --nodelist 'host[1-3]' -N3 --ntasks-per-node 2 --output out --error err job || status=$?
cat out
cat err >&2
srun -N4 --ntasks-per-node 1 find /dev/shm -name 'softefa-*' -printf 'left behind: %p\n'
exit $status
