#!/bin/sh
# reload_and_reboot.sh SCENARIOS: in a guest, reloads efa.ko twice with traffic before each, and repeats that after a reboot.
set -eu

for _ in 1 2; do
	"$1" one_arm_gives_one_event
	modprobe -r efa
	ibv_devinfo && exit 1
	modprobe efa
done
until [ "$(cat /sys/class/infiniband/efa_0/hw_counters/keep_alive_rcvd)" -gt 0 ]; do sleep 0.1; done
dmesg --level=warn,err,crit | grep -i '\<efa\|infiniband' | grep -v taint && exit 1
echo booted | tee -a boots
if [ "$(wc -l <boots)" != 2 ]; then
	reboot
	sleep 600
fi
