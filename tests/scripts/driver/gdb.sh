#!/usr/bin/env bash
# gdb.sh OPTION...: attaches gdb as softefa says, and prints the stack of the driver's probe.
set -euo pipefail

softefa vm --gdb "$@" -- ibv_devices 2>said &
guest=$!
until grep -qs 'attach.gdb' said; do sleep 0.1; done
read -ra gdb < <(grep -o 'gdb [^ ]* -x .*' said)
until [ -S "$(dirname "${gdb[3]}")/gdb" ]; do sleep 0.1; done
"${gdb[@]}" -batch -ex 'break efa_com_admin_init' -ex continue -ex backtrace -ex delete -ex detach
wait $guest
