# shellcheck shell=bash
# These functions serve the cases of `softefa run` and `softefa pair`.

await() {
	until "$@"; do sleep 0.01; done
}

await_file() {
	await test -e "$1"
}

is_stopped() {
	kill -0 "$1" || exit 1
	grep -q '^State:.T' "/proc/$1/status"
}

# The sandbox's own two processes remain.
has_no_process() {
	local processes=(/proc/[0-9]*)
	[ ${#processes[@]} = 2 ]
}

# This fails if a file or a process has been left.
nothing_is_left() {
	[ -z "$(find /tmp /dev/shm -mindepth 1)" ] && has_no_process
}
