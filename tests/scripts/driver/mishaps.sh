#!/bin/sh
# In a guest, this puts the driver through each fault of its card, and prints what it makes of them.
set -eu

card=$(basename /sys/bus/pci/drivers/efa/0000:*)
counter() {
	sleep 0.1
	cat /sys/class/infiniband/*/hw_counters/"$1"
}
await_log() {
	until dmesg | grep -q "$1"; do sleep 0.1; done
	dmesg -C
}
# Only a new probe revives a driver that has given up on its card.
revive() {
	softefa fault clear
	echo "$card" >/sys/bus/pci/drivers/efa/unbind
	echo "$card" >/sys/bus/pci/drivers/efa/bind
	ibv_devinfo >/dev/null
}
opens_under() {
	softefa fault add "$1" >/dev/null
	if ibv_devinfo >/dev/null 2>&1; then echo "$1: opens"; else echo "$1: fails"; fi
}

for event in fatal warning; do
	softefa fault add event=$event >/dev/null
	await_log 'Unknown event'
done

softefa fault add no-keep-alive >/dev/null
until softefa fault list | grep -q 'no-keep-alive  matches 1'; do sleep 0.1; done
before=$(counter keep_alive_rcvd)
sleep 2
[ "$(counter keep_alive_rcvd)" = "$before" ]
softefa fault clear
while [ "$(counter keep_alive_rcvd)" = "$before" ]; do :; done

for rule in admin=any,completion=100ms interrupt=100ms interrupt=repeated; do
	opens_under $rule
	softefa fault clear
done
opens_under admin=alloc_uar,completion=repeated
await_log 'unexpected command id'
revive
for rule in admin=alloc_uar,completion=lost admin=alloc_uar,completion=malformed silent reset; do
	opens_under $rule
	await_log "didn't send any completion"
	revive
done
for rule in interrupt=lost interrupt=malformed; do
	opens_under $rule
	await_log "didn't receive any MSI-X"
	revive
done
opens_under all-ones
setpci -s "$card" COMMAND
revive
softefa status | head -n 1
