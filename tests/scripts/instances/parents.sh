#!/usr/bin/env bash
# parents.sh PROGRAM: inside a run, resolves sysfs paths that have `..` in them, from the shell, that C++ program and Rust.
set -euo pipefail

path=/sys/class/pci_bus/0000:4f/../../0000:4f:00.0
realpath $path
(
	cd -P $path/..
	cat max_link_width
)
"$1" $path
suite --canonicalize $path
cat $path/max_link_{speed,width} /sys/class/../class/infiniband/../dmi/id/product_name
grep -E '^i-[0-9a-f]{17}$' /sys/devices/virtual/dmi/id/board_asset_tag
[ "$(cat $path/../../../../../system/cpu/online)" = "$(cat /sys/devices/system/cpu/online)" ]
