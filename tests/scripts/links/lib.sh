# shellcheck shell=bash
# This prepares two hubs that link over loopback, and shows their logs at exit.

head -c 32 /dev/urandom | base64 >key
cp key key2
touch {one,two}.log
trap 'cat ./*.log >&2' EXIT

# `one` and `two` become the hubs of the fabrics with those names, so they run in the background.
# shellcheck disable=SC2120 # Only some cases have options to add.
one() {
	exec softefa serve --fabric one --listen 127.0.0.1:7001 --key-file key "$@" 2>>one.log
}

# The program in UNDER, if there is one, starts this hub.
# shellcheck disable=SC2120 # Only some cases have options to add.
two() {
	exec ${UNDER:+"$UNDER"} softefa serve --fabric two --peer localhost:7001 --key-file key2 "$@" 2>>two.log
}

# await_line HUB PATTERN: waits until that hub has said it.
await_line() {
	until grep -qs "$2" "$1.log"; do sleep 0.05; done
}

await_link() {
	softefa status --fabric two --wait 60 >/dev/null
	await_line one 'linked with'
}

# This moves 10 MB each way between the node `a` of `one` and the node `b` of `two`.
ping_pong() {
	local program=(fi_pingpong -p efa -e rdm -c -S 100000 -I 100) server
	softefa run --fabric one --node a -- "${program[@]}" &
	server=$!
	until ss -Hltn | grep -q 47592; do sleep 0.05; done
	softefa run --fabric two --node b --require-traffic --report report.json -- "${program[@]}" 127.0.0.1
	wait $server
}
