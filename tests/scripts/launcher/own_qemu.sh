#!/usr/bin/env bash
# This boots two guests in turn with the options that `softefa vfio-user` prints, on a socket whose name needs quoting.
set -euo pipefail

softefa vfio-user --socket "efa, it's.sock" >options &
until [ -s options ]; do sleep 0.1; done
softefa vfio-user --socket "efa, it's.sock" || echo status $?

cd "$SOFTEFA_CACHE"/qemu.*/usr
libraries=$PWD/lib/x86_64-linux-gnu
# The options are quoted for a shell to read.
eval "set -- $(cat /out/options)"
for _ in first second; do
	QEMU_MODULE_DIR=$libraries/qemu "$libraries/ld-linux-x86-64.so.2" --library-path "$libraries" bin/qemu-system-x86_64 \
		-L share/qemu -L share/seabios -nodefaults -display none -serial stdio -no-reboot "$@" \
		-kernel "$SOFTEFA_CACHE"/kernel-latest.*/vmlinux -append 'console=ttyS0 panic=-1' >/out/console
	grep -F '[1d0f:efa2]' /out/console
done
kill $!
wait $!
ls /out
