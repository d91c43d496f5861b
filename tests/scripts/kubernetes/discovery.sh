#!/usr/bin/env bash
# On the hosts of three_hosts.sh, this runs the hub's command from the manifest, while the Service's name changes.
set -euo pipefail

mapfile -t arguments < <(sed -n '/- serve$/,/env:/s/^ *- //p' /mnt/packaging/kubernetes.yaml)
mkdir /run/softefa/{config,secret}
cp key /run/softefa/secret
echo 'faults = []' >/run/softefa/config/softefa.toml
touch hosts
mount --bind hosts /etc/hosts
publish() { printf '10.2.0.%s hubs.softefa.svc\n' "$@" >hosts; }
links_of() { on "$1" softefa status | sed -n 's/^\(.*link.* with [^:]*\).*/\1/p' | sort | xargs; }
await_links() { until [ "$(links_of "$1")" = "$2" ]; do sleep 0.1; done; }
start() {
	# shellcheck disable=SC2016 # The inner shell expands these.
	on "$1" sh -c 'echo $$ >"$0"; exec softefa "$@"' "hub$1.pid" "${arguments[@]}" &
	on "$1" softefa status --wait 60 >/dev/null
}

publish 1
start 1
publish 1 2 3
start 2
start 3
await_links 1 'linked with 10.2.0.2 linked with 10.2.0.3'
await_links 2 'linked with 10.2.0.1 linked with 10.2.0.3'

on 3 softefa node add pod.default
kill -KILL "$(cat hub3.pid)"
publish 1 2
await_links 1 'linked with 10.2.0.2'
await_links 2 'linked with 10.2.0.1'

# The name of the lost host's node is free again.
on 1 softefa run --node pod.default -- fi_pingpong -p efa -e rdm -c -I 10 &
until on 1 ss -Hltn | grep -q 47592; do sleep 0.05; done
on 2 softefa run --node other --report report.json -- fi_pingpong -p efa -e rdm -c -I 10 10.1.0.1
wait $!
