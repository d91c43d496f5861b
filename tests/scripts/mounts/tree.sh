#!/bin/sh
# This lists the first card's files: the type, the mode, the link and the text of each, under names that all cards share.
set -eu

name=$(ls /sys/class/infiniband)
pci=$(readlink -f "/sys/class/infiniband/$name/device")
find "$pci" /sys/module/efa /sys/bus/pci/drivers/efa /sys/class/infiniband /sys/class/infiniband_verbs /sys/dev/char/231:192 \
	/dev/infiniband | while read -r path; do
	if [ -L "$path" ]; then
		text=$(readlink -f "$path")
	elif [ -f "$path" ]; then
		text=$(head -c 300 "$path" 2>/dev/null | tr '\n' ' ' | tr -cd '[:print:]')
	else
		text=
	fi
	printf '%s\t%s\t%s\n' "$path" "$(stat -c %A "$path")" "$text"
done | sed "s|$pci|PCI|g; s|${pci##*/}|ADDRESS|g; s|$name|NAME|g"
