#!/usr/bin/env bash
# release.sh DIR: makes all the packages, for both architectures, in DIR.
set -euo pipefail
here=$(dirname "$0")

# This machine's own build comes first, since it writes the manual.
machines=(x86_64 aarch64)
[ "$(uname -m)" = x86_64 ] || machines=(aarch64 x86_64)
own=$("$here/build.sh" "${machines[0]}")
other=$("$here/build.sh" "${machines[1]}")
"$here/dist.sh" "$own" "$1" "$other"
