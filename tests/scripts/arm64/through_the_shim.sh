#!/bin/sh
# through_the_shim.sh PROGRAM NAME...: in an arm64 guest, runs each scenario on a fabric within the guest.
set -u

program=$1
shift
status=0
for name; do
	echo "$name at $(cut -d' ' -f1 /proc/uptime)"
	"$(dirname "$0")/softefa.sh" run -- "$program" "$name" || { status=$? && echo "$name has failed"; }
done
exit $status
