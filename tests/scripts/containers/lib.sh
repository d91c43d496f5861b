# shellcheck shell=bash
# This starts a hub with the fabric `fab` and an internal Docker network, and removes both at exit.

id=softefa-test-$$
uid=1000

clean_up() {
	docker ps -aq --filter "label=$id" | xargs -r docker rm -f >/dev/null
	docker network rm "$id" >/dev/null
	kill "$hub"
}

# start NAME NODE IMAGE COMMAND...: runs a container as a user of its own.
start() {
	# shellcheck disable=SC2046 # docker-args prints words for the shell to split.
	docker run -d --label "$id" --name "$id-$1" --network "$id" --network-alias "$1" --user "$((++uid)):$uid" \
		--read-only --cap-drop ALL --security-opt no-new-privileges \
		$(softefa docker-args --fabric fab --node "$2") "softefa-test-$3" "${@:4}" >/dev/null
}

await_listener() {
	until docker exec "$id-$1" grep -qs ' 0A .* [1-9][0-9]\{3\}  *0 ' /proc/net/tcp /proc/net/tcp6; do sleep 0.1; done
}

# finish NAME: waits for the container, shows its output and returns its status.
finish() {
	local status
	status=$(docker wait "$id-$1")
	docker logs "$id-$1"
	return "$status"
}

write_report() {
	softefa status --fabric fab --json >report.json
}

trap clean_up EXIT
docker network create --internal "$id" >/dev/null
(umask 077 && exec softefa serve --fabric fab) &
hub=$!
