#!/usr/bin/env bash
# Installs what is missing, using sudo unless it runs as root.
#
#   setup.sh demo         the few packages that `make demo` needs
#   setup.sh test DIR     everything for the tests; the other software stacks go in DIR
#   setup.sh full DIR     only the large stacks, which `test` adds if SOFTEFA_TEST_MATRIX is `full`
#   setup.sh dist DIR     only what `make dist` needs
#   setup.sh guests DIR SOFTEFA    lets that program fill its cache in DIR, since the tests have no network
set -euo pipefail

demo_packages=(gcc libc6-dev ibverbs-providers libfabric-bin)
stack_packages=(
	"${demo_packages[@]}" ibverbs-utils iproute2 libibverbs-dev libopenmpi-dev librdmacm-dev
	openmpi-bin perftest python3-pyverbs
)
image_packages=(hwloc-nox libfabric-dev pciutils libnl-route-3-dev openssh-client openssh-server valgrind)
tool_packages=(
	bubblewrap busybox-static cppcheck debian-archive-keyring g++ gdb lua-check mmdebstrap musl-tools podman python3-pytest shellcheck strace
	tmux tshark util-linux valgrind
)
conda_packages=(rdma-core=65 libfabric=2.6 openmpi=5 ucx=1.22 actionlint)
# The MPIs exclude each other, so each has its own environment. This build of MVAPICH is the one for libfabric.
mpich_packages=(rdma-core=65 libfabric=2.6 mpich=5)
mvapich_packages=(rdma-core=65 libfabric=2.6 mvapich=4.1=hec4dc10_0)
# The wheels of NIXL and Mooncake leave these libraries to the system.
ml_packages=(rdma-core=65 libfabric=2.6 libcurl libhwloc libnuma numpy pip pytest python=3.13)
ml_wheels=(mooncake-transfer-engine-efa-non-cuda==0.3.13.post1 nixl-cu13==1.5.2)
# conda-forge has Rust's library for arm64 in only some versions.
cross_packages=(pip python=3.13 rust=1.94.0 'rust-std-'{aarch64,x86_64}'-unknown-linux-gnu=1.94.0')
cross_wheels=(cargo-zigbuild==0.24.1 'hatchling>=1.27' ziglang==0.17.1)
python_wheels=('hatchling>=1.27' pytest pytest-xdist)
# Only the whole matrix needs these.
old_glibc_packages=('sysroot_linux-'{64,aarch64}'=2.17')
slurm_packages=(iproute2 slurm-client slurmctld slurmd)
kubernetes_root_packages=(containerd containernetworking-plugins etcd-server iproute2 mount openssl procps promtool runc)
kubernetes_packages=('kubernetes-'{client,server}'=1.34.3')
impi_packages=(rdma-core=65 impi_rt=2021.17)
torch_packages=('pytorch-cpu=2.*=cpu_generic*')
go_packages=(go-nocgo)
torch_wheels=('torch==2.16.*' 'cupy-cuda13x==14.*')

as_root() {
	if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

has_package_lists() {
	[ -n "$(apt-get indextargets --format "\$(FILENAME)" 'Created-By: Packages')" ]
}

install_missing() {
	local missing=() package
	for package in "$@"; do
		dpkg-query -W -f "\${Status}" "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
	done
	if [ ${#missing[@]} -gt 0 ]; then
		as_root apt-get update -q
		as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qy --no-install-recommends "${missing[@]}"
	fi
}

# Runs a command that fills a directory, unless the same command has filled it before.
build_once() {
	local directory=$1
	shift
	[ "$(cat "$directory.recipe" 2>/dev/null)" = "$*" ] && return
	rm -f "$directory.recipe"
	as_root rm -rf --one-file-system "$directory"
	"$@"
	echo "$*" >"$directory.recipe"
}

# On Ubuntu there is none, and mmdebstrap uses its own default.
debian_mirror() {
	apt-get indextargets --format "\$(REPO_URI)" 'Origin: Debian' 'Label: Debian' | sed -n 1p
}

make_debian() {
	local suite=$1 root=$2 mirror
	shift 2
	has_package_lists || as_root apt-get update -q
	mirror=$(debian_mirror)
	as_root mmdebstrap --variant=apt --include="$*" --keyring=/usr/share/keyrings/debian-archive-keyring.gpg \
		"$suite" "$root" ${mirror:+"$mirror"}
	# The sandbox mounts the test directory here.
	as_root mkdir -p "$root/mnt"
}

# make_libc ARCHITECTURE ROOT: the base of softefa's image. Nothing in it is run, so it needs no emulator.
make_libc() {
	local mirror
	has_package_lists || as_root apt-get update -q
	mirror=$(debian_mirror)
	as_root mmdebstrap --variant=extract --architectures="$1" --include=libc6,libgcc-s1 \
		--keyring=/usr/share/keyrings/debian-archive-keyring.gpg trixie "$2" ${mirror:+"$mirror"}
	as_root rm -rf "$2"/{etc/apt,etc/hostname,etc/resolv.conf,var}
	as_root ln -s usr/lib "$2/lib"
	[ "$1" != amd64 ] || as_root ln -s usr/lib64 "$2/lib64"
}

make_image_bases() {
	install_missing debian-archive-keyring mmdebstrap
	build_once "$stacks/libc-x86_64" make_libc amd64 "$stacks/libc-x86_64"
	build_once "$stacks/libc-aarch64" make_libc arm64 "$stacks/libc-aarch64"
}

# conda_stack DIRECTORY PACKAGE...
conda_stack() {
	build_once "$1" micromamba create -qy --always-copy -p "$1" --override-channels -c conda-forge "${@:2}"
}

# NIXL would bring PyTorch, which only the whole matrix has.
make_ml() {
	micromamba create -qy --always-copy -p "$1" --override-channels -c conda-forge "${ml_packages[@]}"
	"$1/bin/pip" install -q --root-user-action ignore --no-deps "${ml_wheels[@]}"
}

make_cross() {
	if command -v micromamba >/dev/null; then
		micromamba create -qy --always-copy -p "$1" --override-channels -c conda-forge "${cross_packages[@]}"
	else
		rustup target add {aarch64,x86_64}-unknown-linux-gnu
		/usr/bin/python3 -m venv "$1"
	fi
	"$1/bin/pip" install -q --root-user-action ignore "${cross_wheels[@]}"
}

# Slurm and Kubernetes have roots of their own, so their daemons never become services of this machine.
make_large_stacks() {
	make_image_bases
	install_missing openssh-client
	build_once "$stacks/kubernetes-root" make_debian trixie "$stacks/kubernetes-root" "${kubernetes_root_packages[@]}"
	build_once "$stacks/slurm" make_debian trixie "$stacks/slurm" "${slurm_packages[@]}"
	command -v micromamba >/dev/null || return 0
	conda_stack "$stacks/kubernetes" "${kubernetes_packages[@]}"
	conda_stack "$stacks/impi" "${impi_packages[@]}"
	conda_stack "$stacks/torch" "${torch_packages[@]}"
	conda_stack "$stacks/glibc" "${old_glibc_packages[@]}"
	conda_stack "$stacks/go" "${go_packages[@]}"
	conda_stack "$stacks/python" pip python=3.13
	build_once "$stacks/wheels" "$stacks/python/bin/pip" install -q --no-cache-dir \
		--target "$stacks/wheels" "${torch_wheels[@]}"
}

# rdma-core's Python suite is among its package's documentation, which container images leave out.
unpack_host_pyverbs() {
	local directory=$1 version=$2
	has_package_lists || as_root apt-get update -q
	mkdir "$directory"
	(cd "$directory" && apt-get download -q "python3-pyverbs=$version" && dpkg-deb -x ./*.deb .)
}

install_linters() {
	/usr/bin/python3 -m venv "$1"
	"$1/bin/pip" install -q "${@:2}"
}

# The image's label says which making of the root it holds.
import_image() {
	local root=$1 image made
	image=softefa-test-$(basename "$root")
	made=$(stat -c %Y "$root.recipe")
	[ "$(docker image inspect -f '{{.Config.Labels.made}}' "$image" 2>/dev/null)" = "$made" ] && return
	as_root tar -cC "$root" . | docker import -c "LABEL made=$made" -c 'ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin' - "$image"
}

# As a first use does it: without root.
prepare_guests() {
	local stacks=$1 program=$2 options unprivileged=() guests=(--kernel={latest,6.12}) guest
	umask 022
	mkdir -p "$stacks/guests"
	install "$program" "$stacks/softefa"
	if [ "${SOFTEFA_TEST_MATRIX:-}" = full ]; then
		install "$(PATH=$stacks/cross/bin:$PATH "$(dirname "$0")/../packaging/build.sh" aarch64)" "$stacks/softefa-arm64"
	fi
	if [ "$(id -u)" = 0 ]; then
		chown 65534:65534 "$stacks/guests"
		unprivileged=(setpriv --reuid 65534 --regid 65534 --clear-groups)
	fi
	if [ -z "$(debian_mirror)" ]; then
		SOFTEFA_DEBIAN_MIRROR=$(grep -om1 'http[^ ]*' "$stacks/debian13/etc/apt/sources.list")
		export SOFTEFA_DEBIAN_MIRROR
	fi
	cd "$stacks/guests"
	if [ "${SOFTEFA_TEST_MATRIX:-}" = full ]; then
		guests+=(--kernel=debug '--arch=arm64 --kernel='{latest,latest-16k})
		export SOFTEFA_ARM64_PROGRAM=$stacks/softefa-arm64
	fi
	for guest in "${guests[@]}"; do
		read -ra options <<<"$guest"
		SOFTEFA_CACHE=$PWD "${unprivileged[@]}" ../softefa vm --timeout 3600 "${options[@]}" -- true </dev/null
	done
}

if [ "${1:-}" = guests ]; then
	prepare_guests "$2" "$3"
	exit
fi

if [ "${1:-}" = demo ]; then
	install_missing "${demo_packages[@]}"
	exit
fi

stacks=${2:?usage: setup.sh demo | setup.sh test DIR | setup.sh full DIR}
# The programs under test run as another user, who must be able to read all this.
umask 022
mkdir -p "$stacks"
if [ ! -O "$stacks" ] || [ -L "$stacks" ]; then
	echo "$stacks is not yours; choose another directory with SOFTEFA_TEST_STACKS" >&2
	exit 1
fi

if [ "$1" = full ]; then
	make_large_stacks
	exit
fi

install_missing binutils python3-venv rpm
build_once "$stacks/cross" make_cross "$stacks/cross" "${cross_packages[@]}" "${cross_wheels[@]}"
if [ "$1" = dist ]; then
	make_image_bases
	exit
fi

install_missing "${stack_packages[@]}" "${tool_packages[@]}"
if ! { cargo fmt --version && cargo clippy --version; } >/dev/null 2>&1; then
	rustup component add rustfmt clippy
fi
build_once "$stacks/debian13" make_debian trixie "$stacks/debian13" "${stack_packages[@]}" "${image_packages[@]}"
build_once "$stacks/host-pyverbs" unpack_host_pyverbs "$stacks/host-pyverbs" "$(dpkg-query -W -f "\${Version}" python3-pyverbs)"
build_once "$stacks/linters" install_linters "$stacks/linters" 'ruff>=0.6,<1' mypy "${python_wheels[@]}"
# The tests have no network, and make virtual environments from these.
build_once "$stacks/python-wheels" "$stacks/linters/bin/pip" download -q -d "$stacks/python-wheels" "${python_wheels[@]}"
# For Debian 13's Python.
build_once "$stacks/cuda-bindings" "$stacks/linters/bin/pip" install -q --target "$stacks/cuda-bindings" \
	--python-version 3.13 --only-binary :all: 'cuda-bindings==13.*' 'nvidia-cuda-runtime==13.*' \
	'nvidia-cuda-runtime-cu12==12.*' 'nvidia-nvml-dev-cu12==12.*'
build_once "$stacks/perfetto" "$stacks/linters/bin/pip" install -q --target "$stacks/perfetto" 'perfetto==0.*'
rm -f "$stacks/docker.ready"
if docker info >/dev/null 2>&1; then
	docker compose version >/dev/null 2>&1 || command -v docker-compose >/dev/null || install_missing docker-compose
	build_once "$stacks/debian12" make_debian bookworm "$stacks/debian12" ibverbs-providers libfabric-bin
	import_image "$stacks/debian12"
	import_image "$stacks/debian13"
	touch "$stacks/docker.ready"
else
	echo "no Docker engine answers, so the tests of containers will be reported as skipped" >&2
fi
if command -v micromamba >/dev/null; then
	conda_stack "$stacks/conda" "${conda_packages[@]}"
	conda_stack "$stacks/mpich" "${mpich_packages[@]}"
	conda_stack "$stacks/mvapich" "${mvapich_packages[@]}"
	build_once "$stacks/ml" make_ml "$stacks/ml" "${ml_packages[@]}" "${ml_wheels[@]}"
else
	echo "micromamba is not installed, so the tests on conda-forge's stack will be reported as skipped" >&2
fi
if [ "${SOFTEFA_TEST_MATRIX:-}" = full ]; then
	make_large_stacks
fi
