#!/usr/bin/env bash
# This gives the driver's source a version of its own, and shows that the guest loads that build.
set -euo pipefail

cp -r "$SOFTEFA_CACHE"/kernel-latest.*/efa .
echo 'MODULE_VERSION("edited");' >>efa/efa_main.c
softefa vm --check --module-src efa -- sh -ec 'modprobe -r efa; modprobe efa; cat /sys/module/efa/version; ibv_devices'
