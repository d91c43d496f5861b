#!/usr/bin/env bash
# dist.sh PROGRAM DIR [PROGRAM]: makes a tarball, a .deb, an .rpm and a wheel of each build of the command, in DIR.
# The first must run on this machine. It needs dpkg-deb, rpmbuild and hatchling.
set -euo pipefail
umask 022
mapfile -t programs < <(realpath "$1" "${@:3}")
mkdir -p "$2"
out=$(realpath "$2")
cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

version=$("${programs[0]}" --version | cut -d' ' -f2)
summary='userspace emulator of the AWS Elastic Fabric Adapter'
description='Runs unmodified rdma-core, libfabric, MPI and efa.ko without hardware or root.'

machine_of() {
	case $(readelf --file-header "$1") in
	*AArch64*) echo aarch64 ;;
	*) echo x86_64 ;;
	esac
}

write_documents() {
	local share=$1 docs=$1/doc/softefa
	"${programs[0]}" write-manual "$share"
	gzip -9n "$share"/man/man1/*
	mkdir -p "$docs"
	tar -c --exclude=target --exclude=__pycache__ README.md ARCHITECTURE.md LICENSE-* docs examples | tar -xC "$docs"
	cp packaging/{Dockerfile,kubernetes.yaml,softefa.lua} "$docs"
	cp LICENSE-MIT "$docs/copyright"
}

make_deb() {
	local architecture=${machine/x86_64/amd64} libgcc=
	architecture=${architecture/aarch64/arm64}
	[[ $(readelf --dynamic "$program") != *libgcc_s* ]] || libgcc=', libgcc-s1'
	mkdir "$root/DEBIAN"
	cat >"$root/DEBIAN/control" <<-END
		Package: softefa
		Version: $version
		Architecture: $architecture
		Section: devel
		Priority: optional
		Maintainer: The softefa authors
		Installed-Size: $(du -sk "$root/usr" | cut -f1)
		Depends: libc6 (>= $glibc)$libgcc
		Recommends: ibverbs-providers
		Suggests: debian-archive-keyring, libfabric-bin
		Description: $summary
		 $description
	END
	dpkg-deb -Zgzip --root-owner-group --build "$root" "$out/softefa_${version}_$architecture.deb" >/dev/null
}

# The payload is gzip, which the rpm of every system with glibc 2.17 reads.
make_rpm() {
	cat >"$root/spec" <<-END
		%define __os_install_post %{nil}
		%define debug_package %{nil}
		%define _build_id_links none
		%define _binary_payload w6.gzdio
		Name: softefa
		Version: $version
		Release: 1
		Summary: $summary
		License: MIT OR Apache-2.0
		AutoReqProv: no
		Requires: glibc >= $glibc
		%description
		$description
		%install
		cp -a $root/usr %{buildroot}
		%files
		$(cd "$root" && find usr ! -type d -printf '/%p\n' -o -path '*/softefa*' -printf '%%dir /%p\n')
	END
	rpmbuild --quiet -bb --target "$machine" --define "_topdir $root/rpm" --define "_dbpath $root/rpm/db" "$root/spec" >/dev/null
	cp "$root"/rpm/RPMS/*/*.rpm "$out"
}

make_wheel() {
	local platform=manylinux_${glibc/./_}_$machine
	[ "$glibc" != 2.17 ] || platform=manylinux2014_$machine.$platform
	SOFTEFA_WHEEL_PROGRAM=$root/usr/bin/softefa SOFTEFA_WHEEL_ARM64_PROGRAM=$guest_program \
		SOFTEFA_WHEEL_PLATFORM=$platform hatchling build --target wheel --directory "$out" >/dev/null
}

write_documents "$work/share"
for program in "${programs[@]}"; do
	machine=$(machine_of "$program")
	glibc=$(readelf --version-info "$program" | grep 'Flags: none' | grep -o 'GLIBC_[0-9.]*' | cut -d_ -f2 | sort -V | tail -n 1)
	root=$work/$machine
	install -D "$program" "$root/usr/bin/softefa"
	# `softefa vm --arch arm64` runs the other build in its guest.
	guest_program=
	for other in "${programs[@]}"; do
		[ "$machine $(machine_of "$other")" = 'x86_64 aarch64' ] || continue
		guest_program=$root/usr/libexec/softefa/softefa-arm64
		install -D "$other" "$guest_program"
	done
	cp -r "$work/share" "$root/usr"
	chmod -R u+w,go=u-w "$root"

	name=softefa-$version-$machine-linux
	tar -czf "$out/$name.tar.gz" --owner=0 --group=0 --sort=name --transform "s/^usr/$name/" -C "$root" usr
	make_deb
	make_rpm
	make_wheel
done
(cd "$out" && sha256sum softefa[-_]"$version"* >SHA256SUMS)
