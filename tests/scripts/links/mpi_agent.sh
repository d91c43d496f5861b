#!/bin/bash
# mpi_agent.sh ADDRESS COMMAND...: stands in for ssh, and runs mpirun's daemon on that host of three_hosts.sh.
host=${1##*.}
on "$host" softefa run --quiet --node "gpu$host" -- bash -c "${*:2}"
