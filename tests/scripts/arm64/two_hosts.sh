#!/usr/bin/env bash
# two_hosts.sh PROGRAM...: runs its server on this host, and its client on an arm64 guest that is a second host.
set -euo pipefail
. "$SCRIPTS/links/lib.sh"

one &
softefa status --fabric one --wait 60
softefa run --fabric one --node x86 -- "$@" &
server=$!
# shellcheck disable=SC2016 # The guest's shell expands these.
/mnt/x86_64/bin/softefa vm --arch arm64 --share /mnt --network -- sh -ec '
	install -o 65534 -m 600 key2 /tmp/key
	"$0" serve --fabric /tmp/two --peer 10.0.2.2:7001 --key-file /tmp/key &
	"$0" status --fabric /tmp/two --wait 300
	"$0" run --fabric /tmp/two --node arm64 --require-traffic --report /tmp/report.json -- "$@" 10.0.2.2
	cp /tmp/report.json .' "$SCRIPTS/arm64/softefa.sh" "$@"
wait $server
