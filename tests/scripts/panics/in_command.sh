#!/usr/bin/env bash
# in_command.sh THREAD COMMAND...: runs softefa or a stand-in under gdb, until it gets SIGTRAP or changes directory.
# It then makes the named thread panic, and exits with the status of the command.
set -euo pipefail

thread=$1
shift
function=$(nm "$(command -v softefa)" | awk '/panic_cannot_unwind/ { print $3 }')
start=(-ex run)
# A run's first fork makes its worker, which has the hub.
[ "$1" != softefa ] || start=(-ex 'set follow-fork-mode child' -ex 'tcatch fork' -ex run -ex stepi
	-ex 'set follow-fork-mode parent' -ex continue)
# The stack must be aligned as after a call, and clear of the red zone.
exec gdb -q -batch -return-child-result -ex 'set language c' -ex 'catch syscall chdir' "${start[@]}" -ex delete \
	-ex "python next(it for it in gdb.selected_inferior().threads() if it.name == '$thread').switch()" \
	-ex "set \$sp = ((long) \$sp & -16) - 264" -ex "jump *&'$function'" --args "$@"
