#!/usr/bin/env bash
# release.sh DIR BASES: makes all the packages and images, for both architectures, in DIR.
# BASES/libc-MACHINE is a root with a C library, as tests/setup.sh makes it.
set -euo pipefail
here=$(dirname "$0")

# This machine's own build comes first, since it writes the manual.
machines=(x86_64 aarch64)
[ "$(uname -m)" = x86_64 ] || machines=(aarch64 x86_64)
own=$("$here/build.sh" "${machines[0]}")
other=$("$here/build.sh" "${machines[1]}")
version=$("$own" --version | cut -d' ' -f2)
programs=("$own" "$other")
mkdir -p "$1"
for index in 0 1; do
	machine=${machines[index]}
	"$here/image.sh" "$1/softefa-$version-$machine-image.tar" "localhost/softefa:$version" "$machine" "${programs[index]}" "$2/libc-$machine"
done
"$here/dist.sh" "$own" "$1" "$other"
