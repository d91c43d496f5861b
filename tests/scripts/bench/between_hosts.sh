#!/usr/bin/env bash
# between_hosts.sh tcp|efa OPTION...: under three_hosts.sh, runs fi_pingpong from the second host to the first.
# The program in UNDER, if there is one, starts the hubs.
set -euo pipefail

if [ "$1" = tcp ]; then
	server=() client=()
	program=(fi_pingpong -p tcp -d eth2 "${@:2}")
else
	for host in 1 2; do
		on $host ${UNDER:+"$UNDER"} softefa serve --listen 10.2.0.$host:7471 --peer 10.2.0.1:7471 --key-file key &
	done
	on 2 softefa status --wait 60
	server=(softefa run --quiet --node a --)
	client=(softefa run --quiet --report report.json --node b --)
	program=(fi_pingpong -p efa -f efa "${@:2}")
fi
on 1 "${server[@]}" "${program[@]}" >/dev/null &
until on 1 ss -Hltn | grep -q 47592; do sleep 0.01; done
on 2 "${client[@]}" "${program[@]}" 10.2.0.1
