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
for ((tick = 1; ; tick++)); do
	sleep 0.1
	grep -q '^State:.T' /proc/$churn/status && break
	kill -0 $churn
	((tick % 600)) && continue
	latest=$(tail -1 log)
	echo "$SECONDS s: $latest: $(usage "${latest##* }"); hubs: $(usage "${hubs[0]}"), $(usage "${hubs[1]}")"
done
latest=$(tail -1 log)
echo "$SECONDS s: $latest"
# With living peers it has 7 descriptors, 8 mappings of its own, and a ring each way to each peer's place.
await has_at_most "${latest##* }" 7 20
kill -CONT $churn
wait $churn
for hub in "${hubs[@]}"; do await has_at_most "$hub" "$idle_descriptors" "$idle_mappings"; done
softefa status --fabric one --json >report.json
kill "${hubs[@]}"
wait
