#!/usr/bin/env bash
# cluster.sh SCRIPT [PROGRAM]: runs a script of this folder beside a real Kubernetes with one host. PROGRAM goes into
# the pods' image. Root only makes the images and the id maps: the cluster has a user namespace, and no network.
set -euo pipefail
[ $UID = 0 ] || exec sudo --preserve-env=STAGE,STACKS,SCRIPTS "$0" "$@"
umask 022
trap 'kill "${holder-}"; rm -rf images extra' EXIT

mkdir -p images extra/{etc/ssh,opt,usr/local/bin}
image() { "$STAGE/packaging/image.sh" "images/$1.tar" "localhost/$1:$2" "$(uname -m)" "${@:3}"; }
image softefa "$("$STAGE/bin/softefa" --version | cut -d' ' -f2)" "$STAGE/bin/softefa" "$STACKS/libc-$(uname -m)"
echo 'int pause(void); int main(void) { for (;;) pause(); }' | gcc -static -xc - -o images/pause
image pause 1 images/pause
# The pods' image has nothing of softefa's.
ssh-keygen -q -t ed25519 -N '' -f extra/opt/key
chmod 644 extra/opt/key
echo 'user:*:1000:1000::/tmp:/bin/sh' | cat "$STACKS/debian13/etc/passwd" - >extra/etc/passwd
printf 'Port 2222\nIdentityFile /opt/key\nStrictHostKeyChecking no\nUserKnownHostsFile /dev/null\n' >extra/etc/ssh/ssh_config
[ $# = 1 ] || install "$STAGE/built/$2" extra/usr/local/bin/program
image job 1 /bin/busybox "$STACKS/debian13" extra

unshare --user sleep infinity &
holder=$!
until [ "$(readlink /proc/$holder/ns/user)" != "$(readlink /proc/self/ns/user)" ]; do sleep 0.01; done
for map in uid_map gid_map; do echo '0 200000 65536' >/proc/$holder/$map; done
nsenter --target $holder --user setpriv --pdeathsig KILL unshare --net --mount --pid --uts --ipc --fork --kill-child \
	"$SCRIPTS/kubernetes/host.sh" "$1"
