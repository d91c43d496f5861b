#!/usr/bin/env bash
# osu.sh PREFIX BENCHMARK COMMAND...: runs a command in which `./osu` is one of MVAPICH's copies of OSU's benchmarks,
# linked with the MPI under PREFIX. MPICH has the same ABI under another name.
set -euo pipefail
prefix=$1

# The copy cannot follow its RPATH back to MVAPICH.
cp "$2" osu
mkdir lib
ln -s "$prefix/lib/libmpi.so" lib/libmpi.so.0
export LD_LIBRARY_PATH=$PWD/lib:$prefix/lib
exec "${@:3}"
