#!/bin/sh
# Inside a run of two nodes, this prints the GID that each launcher's rank variable leads to.
gid=/sys/class/infiniband/rdmap79s0/ports/1/gids/0
cat $gid
OMPI_COMM_WORLD_RANK=1 cat $gid
PMIX_RANK=2 cat $gid
PMI_RANK=3 cat $gid
SLURM_PROCID=4 cat $gid
SLURM_PROCID=0 RANK=5 cat $gid
RANK=1 softefa run --node node0 cat $gid
