# shellcheck shell=bash
# These functions serve the cases in which a hang is found on demand.

# await_wait FABRIC PATTERN: waits until `softefa status` says it of something that waits.
await_wait() {
	until softefa status --fabric "$1" 2>/dev/null | grep "^waiting: .*$2" >/dev/null; do sleep 0.2; done
}

# interrupt PID SIGNAL: ends a run that is in the background, and prints its status.
interrupt() {
	local status=0
	kill -s "$2" "$1"
	wait "$1" || status=$?
	echo "status $status"
}
