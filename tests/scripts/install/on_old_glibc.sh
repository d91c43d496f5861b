#!/usr/bin/env bash
# on_old_glibc.sh ARGUMENT...: gives those to the `softefa run` of a release, in a root that has only glibc 2.17.
set -euo pipefail

stacks=$(dirname "$SOFTEFA_CACHE")
mkdir -p root/{lib64,proc,dev,sys,tmp,mnt} "root$stacks"
cp -a "$stacks"/glibc/x86_64-conda-linux-gnu/sysroot/lib64/*.so* root/lib64
# shellcheck disable=SC2016 # The inner shell expands these.
exec unshare -Urm sh -ec 'for it in /proc /dev /sys /mnt "$0"; do mount --rbind "$it" "root$it"; done
	exec chroot root /mnt/x86_64/bin/softefa run "$@"' "$stacks" "$@"
