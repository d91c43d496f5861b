#!/bin/bash
# instructions.sh WRITES PROGRAM [OPTION...]: prints the instructions of each write, under the run's options.
set -euo pipefail

softefa run --quiet --report report.json "${@:3}" -- valgrind -q --tool=callgrind --callgrind-out-file=counts \
	--toggle-collect=measured_writes "$2" idle_peers 0 "$1" >/dev/null
awk -v writes="$1" '/^totals:/ { print $2 / writes }' counts
