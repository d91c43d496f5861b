#!/usr/bin/env bash
# package.sh DIR tarball|deb|rpm|wheel ARGUMENT...: installs that package of DIR under ./usr, and runs its command.
# It then shows its completion and a man page, which a wheel lacks.
set -euo pipefail

case $2 in
tarball) tar -xf "$1"/*-x86_64-linux.tar.gz --one-top-level=usr --strip-components=1 ;;
deb) mkdir root && cd root && dpkg-deb -x "$1"/*_amd64.deb . ;;
rpm) unshare -Ur rpm --root "$PWD" --install --nodeps "$1"/*.x86_64.rpm ;;
wheel) python3 -m venv usr && usr/bin/pip install -q --no-index --find-links "$1" softefa ;;
esac
PATH=/usr/bin usr/bin/softefa "${@:3}"
[ "$2" != wheel ] || exit 0
# shellcheck source=/dev/null
. usr/share/bash-completion/completions/softefa
complete -p softefa
zcat usr/share/man/man1/softefa-run.1.gz
