#!/usr/bin/env bash
# soak.sh SOFTEFA SECONDS: checked traffic under --chaos, with kills. Each minute it prints the descriptors,
# shared mappings and resident KiB of the one worker that is never killed, and of both hubs.
set -euo pipefail
programs=$(realpath "$(dirname "$0")/programs")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
install "$1" "$work/softefa"
install "$programs/../scripts/survival/churn.sh" "$work"
cd "$work"
gcc -O2 -D_GNU_SOURCE -DRDMA_CORE=44 "$programs"/{churn,scenarios/endpoint}.c -libverbs -lefa -o churn
unprivileged=()
if [ "$(id -u)" = 0 ]; then
	chown -R 65534 .
	unprivileged=(setpriv --reuid 65534 --regid 65534 --clear-groups)
fi
bwrap --dev-bind / / --unshare-net --unshare-pid --proc /proc --die-with-parent "${unprivileged[@]}" env PATH="$work:$PATH" \
	timeout $(($2 + 600)) bash -c "(sleep $2; touch stop) & churn.sh churn 1000000 3000 --chaos"
