#!/usr/bin/env bash
# with_system_libibverbs.sh COMMAND...: runs a command in which NIXL uses the libibverbs that is beside `python`.
# NIXL's wheel asks for libibverbs by a private name, and its own copy cannot load the environment's provider.
set -euo pipefail

prefix=$(python -c 'import sys; print(sys.prefix)')
links=$(mktemp -d)
for private in "$prefix"/lib/python3.13/site-packages/nixl_cu13.libs/libibverbs-*; do
	ln -s "$prefix/lib/libibverbs.so.1" "$links/$(basename "$private")"
done
# Its UCX asks for the system's libefa, which must be of the same release.
ln -s "$prefix/lib/libefa.so.1" "$links"
export LD_LIBRARY_PATH=$links PYTHONDONTWRITEBYTECODE=1
exec "$@"
