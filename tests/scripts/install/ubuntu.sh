#!/usr/bin/env bash
# This starts a first guest where apt has only an Ubuntu source, and none of Debian's keys.
# The source is a local one, and the Debian mirror that it tells of is empty, so the error shows what softefa found.
set -euo pipefail

# package NAME FILE: adds a package with that one file, which comes from stdin.
package() {
	install -Dm644 /dev/stdin "$1/$2"
	mkdir "$1/DEBIAN"
	printf 'Package: %s\nVersion: 1\nArchitecture: all\nMaintainer: test\nDescription: test\n' "$1" >"$1/DEBIAN/control"
	dpkg-deb --root-owner-group --build "$1" "ubuntu/$1.deb" >/dev/null
	cat "$1/DEBIAN/control"
	printf 'Filename: %s\nSize: %s\nSHA256: %.64s\n\n' "$1.deb" "$(stat -c %s "ubuntu/$1.deb")" "$(sha256sum "ubuntu/$1.deb")"
}
index=ubuntu/dists/noble/main/binary-amd64
mkdir -p $index far/debian apt/{empty,lists/partial}
package debian-archive-keyring usr/share/keyrings/debian-archive-keyring.gpg </dev/null >$index/Packages
printf 'Suite: sid\nBaseURI: file:/out/far/debian/\n' |
	package python-apt-common usr/share/python-apt/templates/Debian.info >>$index/Packages
echo 'deb [trusted=yes] file:/out/ubuntu noble main' >apt/sources.list
touch apt/status
cat >apt/apt.conf <<END
Dir::State "/out/apt"; Dir::State::status "/out/apt/status"; Dir::Cache "/out/apt"; APT::Sandbox::User "root";
Dir::Etc::sourcelist "/out/apt/sources.list"; Dir::Etc::sourceparts "/out/apt/empty"; Dir::Etc::parts "/out/apt/empty";
END
export APT_CONFIG=/out/apt/apt.conf SOFTEFA_CACHE=/out/cache
apt-get -qq update
exec unshare -Urm sh -c 'mount -t tmpfs tmpfs /usr/share/keyrings
	[ ! -d /usr/share/python-apt ] || mount -t tmpfs tmpfs /usr/share/python-apt
	exec softefa vm -- true'
