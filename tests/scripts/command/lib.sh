# shellcheck shell=bash
# These functions serve the cases of `softefa run` and `softefa pair`.

await_file() {
	until [ -e "$1" ]; do sleep 0.01; done
}

# This fails if a file or a process has been left. The sandbox's own two processes remain.
nothing_is_left() {
	[ -z "$(find /tmp /dev/shm -mindepth 1)" ]
	local processes=(/proc/[0-9]*)
	[ ${#processes[@]} = 2 ]
}
