#!/usr/bin/env bash
# Prints the effect of each environment variable that softefa reads or sets.
set -euo pipefail

# Prints a command line and, on the same line, what it wrote to stdout.
show() { echo "$1 => $(bash -c "$1" | paste -sd ' ')"; }

softefa serve --fabric fabric --nodes 2 &
softefa status --fabric fabric --wait 500 >&2
show 'SOFTEFA_FABRIC=fabric softefa status | grep -o "^node[0-9]"'
show 'SOFTEFA_FABRIC=fabric softefa run --node joined -- true; softefa status --fabric fabric | grep -o ^joined'
show 'SOFTEFA_FABRIC=fabric softefa run --fabric= -- softefa status | grep -o "^[a-z0-9]\+"'
show 'softefa run --fabric fabric -- printenv SOFTEFA_FABRIC'
show 'softefa run --node left -- printenv SOFTEFA_NODE'
show 'softefa run --nodes 3 -- printenv SOFTEFA_NODES'
show 'softefa run --nodes 3 -- env SOFTEFA_NODES= SOFTEFA_NODE=node2 uname -n'
show 'softefa run --nodes 3 -- env SOFTEFA_NODES=2 RANK=5 uname -n'
show 'softefa run --nodes 3 -- env -u SOFTEFA_HOSTS uname -n'

# Each rank's variable wins over those that follow it.
ranks=(RANK OMPI_COMM_WORLD_RANK PMIX_RANK PMI_RANK SLURM_PROCID)
for index in "${!ranks[@]}"; do
	next=${ranks[index + 1]:-}
	show "softefa run --nodes 3 -- env ${ranks[index]}=2 ${next:+$next=1 }uname -n"
done
for sizes in LOCAL_WORLD_SIZE:WORLD_SIZE OMPI_COMM_WORLD_LOCAL_SIZE:OMPI_COMM_WORLD_SIZE MPI_LOCALNRANKS:PMI_SIZE; do
	for here in 2 4; do
		show "softefa run --nodes 3 -- env RANK=1 ${sizes%:*}=$here ${sizes#*:}=4 uname -n"
	done
done

for progress in '' callers thread; do
	show "SOFTEFA_PROGRESS=$progress softefa run -- traffic hooks"
done
for slots in '' 1 8 64; do
	show "SOFTEFA_RING_SLOTS=$slots softefa run --nodes 2 -- traffic in-flight"
done
for level in '' info debug; do
	show "SOFTEFA_LOG=$level softefa run -q -- traffic refusal 2>&1 | grep -ow 'INFO\|DEBUG' | sort -u"
done
for bad in SOFTEFA_NODE=a/b SOFTEFA_NODES=0 SOFTEFA_PROGRESS=fast SOFTEFA_RING_SLOTS=3; do
	show "$bad softefa run -- true; echo \$?"
done

# No guest can be made from these, and the error names the directory or the mirror that was tried.
show 'SOFTEFA_CACHE=/etc/own XDG_CACHE_HOME=/etc/xdg softefa vm -- true 2>&1 | grep -om1 /etc/own'
show 'SOFTEFA_CACHE= XDG_CACHE_HOME=/etc/xdg softefa vm -- true 2>&1 | grep -om1 /etc/xdg/softefa'
show 'SOFTEFA_CACHE= HOME=/etc/home softefa vm -- true 2>&1 | grep -om1 /etc/home/.cache/softefa'
show 'SOFTEFA_CACHE=cache SOFTEFA_DEBIAN_MIRROR=file:/no-mirror softefa vm -- true 2>&1 | grep -om1 /no-mirror | uniq'

mkdir scratch
show 'TMPDIR=/out/scratch softefa run -- printenv LD_PRELOAD | grep -o ^/out/scratch/'
show 'LD_PRELOAD=libm.so.6 softefa run -- printenv LD_PRELOAD | grep -o ^libm.so.6:'
show 'ASAN_OPTIONS=verbosity=0 softefa run -- printenv ASAN_OPTIONS'
show 'softefa run --no-shm -- printenv FI_EFA_ENABLE_SHM_TRANSFER'
show 'SHELL=/bin/echo softefa run --nodes 2 -- ssh node1 true'
gpus='softefa run --gpus --instance p4d.24xlarge --'
show "PATH=\$PATH:/own $gpus printenv PATH | grep -o :/own"
show "LD_LIBRARY_PATH=/own $gpus printenv LD_LIBRARY_PATH | grep -o :/own"
show "$gpus traffic count-gpus"
show "CUDA_VISIBLE_DEVICES=1,5 $gpus traffic count-gpus"

echo 'int main(void) { return 0; }' | mpicc -Wl,--no-as-needed -x c - -o mpi-program
for mtl in ofi ^ofi; do
	show "OMPI_MCA_mtl=$mtl softefa doctor ./mpi-program | grep -c OMPI_MCA_mtl"
done
