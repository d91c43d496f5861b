#!/usr/bin/env bash
# dist.sh PROGRAM DIR: makes a tarball and a Debian package of the built command, in DIR.
set -euo pipefail
umask 022
program=$(realpath "$1")
mkdir -p "$2"
out=$(realpath "$2")
cd "$(dirname "$0")/.."

version=$("$program" --version | cut -d' ' -f2)
name=softefa-$version-x86_64-linux
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

prefix=$work/$name
docs=$prefix/share/doc/softefa
install -Ds "$program" "$prefix/bin/softefa"
"$program" write-manual "$prefix/share"
gzip -9n "$prefix"/share/man/man1/*
mkdir -p "$docs"
tar -c --exclude=target --exclude=__pycache__ README.md ARCHITECTURE.md LICENSE-* docs examples | tar -xC "$docs"
cp packaging/{Dockerfile,softefa.lua} "$docs"
cp LICENSE-MIT "$docs/copyright"
chmod -R u+w,go=u-w "$prefix"
tar -czf "$out/$name.tar.gz" --owner=0 --group=0 --sort=name -C "$work" "$name"

glibc=$(objdump -p "$program" | grep -o 'GLIBC_[0-9.]*' | cut -d_ -f2 | sort -V | tail -n 1)
mkdir -p "$work/deb/DEBIAN"
mv "$prefix" "$work/deb/usr"
cat >"$work/deb/DEBIAN/control" <<END
Package: softefa
Version: $version
Architecture: amd64
Section: devel
Priority: optional
Maintainer: The softefa authors
Installed-Size: $(du -sk "$work/deb/usr" | cut -f1)
Depends: libc6 (>= $glibc), libgcc-s1
Recommends: ibverbs-providers
Suggests: debian-archive-keyring, libfabric-bin
Description: userspace emulator of the AWS Elastic Fabric Adapter
 Runs unmodified rdma-core, libfabric, MPI and efa.ko without hardware or root.
END
dpkg-deb --root-owner-group --build "$work/deb" "$out/softefa_${version}_amd64.deb"
