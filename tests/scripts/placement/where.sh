#!/bin/sh
# Prints this process's rank, its host name and its card's GID.
rank=${RANK:-${OMPI_COMM_WORLD_RANK:-${PMI_RANK:-${SLURM_PROCID:-0}}}}
echo "$rank $(uname -n) $(cat /sys/class/infiniband/rdmap79s0/ports/1/gids/0)"
