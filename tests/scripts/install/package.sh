#!/usr/bin/env bash
# package.sh tarball|deb ARGUMENT...: unpacks that package, runs its command, and shows its completion and a man page.
set -euo pipefail

if [ "$1" = tarball ]; then
	mkdir usr
	tar -xf /mnt/dist/*.tar.gz -C usr --strip-components=1
else
	dpkg-deb -x /mnt/dist/*.deb deb
	cd deb
fi
usr/bin/softefa "${@:2}"
# shellcheck source=/dev/null
. usr/share/bash-completion/completions/softefa
complete -p softefa
zcat usr/share/man/man1/softefa-run.1.gz
