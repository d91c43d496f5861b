#!/usr/bin/env bash
# three_hosts.sh SCRIPT [ARGUMENT...]: runs that bash script beside three hosts, which are network namespaces, and without root.
#
# Host N is 10.1.0.N for launchers and 10.2.0.N for links, so that a cut leaves the launcher alone.
# `on N COMMAND` runs there without any capability, in the environment of the fabric `hostN`.
set -euo pipefail
[ -n "${HOSTS_INSIDE:-}" ] || HOSTS_INSIDE=1 exec unshare --user --map-current-user --keep-caps --net --mount bash "$0" "$@"

on() {
	SOFTEFA_FABRIC=$HOSTS_HOME/host$1 nsenter --target "$(cat "$HOSTS_HOME/host$1.pid")" --net --uts \
		setpriv --ambient-caps=-all --inh-caps=-all "${@:2}"
}

cut_off() {
	ip link set "net2-$1" nomaster
}

heal() {
	ip link set "net2-$1" master net2
}

# serve N OPTION...: the same command on every host, but for its own address.
serve() {
	on "$1" softefa serve --listen "10.2.0.$1:7471" --peer 10.2.0.{1,2,3}:7471 --key-file key "${@:2}"
}

export HOSTS_HOME=$PWD
export -f on cut_off heal serve
head -c 32 /dev/urandom | base64 >key
for net in net1 net2; do ip link add $net up type bridge; done
for host in 1 2 3; do
	unshare --net --uts sh -c "hostname host$host; echo \$\$ >host$host.pid; exec sleep infinity" >/dev/null 2>&1 &
	until [ -s host$host.pid ]; do sleep 0.01; done
	nsenter --target $! --net ip link set lo up
	for net in 1 2; do
		ip link add net$net-$host up master net$net type veth peer name eth$net netns $!
		nsenter --target $! --net sh -c "ip address add 10.$net.0.$host/24 dev eth$net; ip link set eth$net up"
	done
done
"$@"
