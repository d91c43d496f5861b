#!/usr/bin/env bash
# churn.sh PROGRAM KILLS MESSAGES [OPTION...]: runs churn.c on two linked hubs, and fails if anything is left of the dead.
set -euo pipefail
program=$1 kills=$2 messages=$3
shift 3

# Its descriptors, shared mappings and resident KiB.
usage() {
	echo "$(find "/proc/$1/fd" -mindepth 1 | wc -l) $(grep -c memfd: "/proc/$1/maps") $(awk '/^VmRSS/ { print $2 }' "/proc/$1/status")"
}

await() {
	until "$@"; do sleep 0.05; done
}

is_stopped() {
	kill -0 "$1" || exit 1
	grep -q '^State:.T' "/proc/$1/status"
}

has_at_most() {
	local descriptors mappings
	read -r descriptors mappings _ <<<"$(usage "$1")"
	((descriptors <= $2 && mappings <= $3))
}

head -c 32 /dev/urandom >key
# A worker's successor can start only once all that it held has been returned.
options=(--key-file key --peer '127.0.0.1:7001,127.0.0.1:7002' --fault 'max-qp=1,max-pd=1,max-mr=1,timeout=10min' "$@")
softefa serve --fabric one --listen 127.0.0.1:7001 "${options[@]}" &
hubs=($!)
softefa serve --fabric two --listen 127.0.0.1:7002 "${options[@]}" &
hubs+=($!)
for fabric in one two; do softefa status --fabric $fabric --wait 60 >/dev/null; done
read -r idle_descriptors idle_mappings _ <<<"$(usage "${hubs[0]}")"

eval "$(softefa env --fabric one --node worker0)"
"$program" "$kills" "$messages" "$PWD/one" "$PWD/two" >log &
churn=$!
await is_stopped $churn
survivor=$(awk '{ print $NF }' log)
read -r descriptors_before mappings_before _ <<<"$(usage "$survivor")"
kill -CONT $churn
for ((tick = 0; ; tick++)); do
	((tick % 600)) || echo "$SECONDS s: $(tail -1 log): $(usage "$survivor"); hubs: $(usage "${hubs[0]}"), $(usage "${hubs[1]}")"
	is_stopped $churn && break
	sleep 0.1
done
echo "$SECONDS s: $(tail -1 log)"
await has_at_most "$survivor" "$descriptors_before" "$mappings_before"
kill -CONT $churn
wait $churn
for hub in "${hubs[@]}"; do await has_at_most "$hub" "$idle_descriptors" "$idle_mappings"; done
softefa status --fabric one --json >report.json
kill "${hubs[@]}"
wait
