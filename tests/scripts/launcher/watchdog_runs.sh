#!/bin/sh
# In a guest, prints how often the clocksource watchdog has run in three seconds.
set -eu

cd /sys/kernel/tracing
echo 1 >events/timer/timer_expire_entry/enable
sleep 3
echo 0 >tracing_on
grep -q function= trace
grep -c function=clocksource_watchdog trace || true
