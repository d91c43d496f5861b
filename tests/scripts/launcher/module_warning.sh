#!/usr/bin/env bash
# This loads a module twice: from its source, and then built, with the parameter that makes it warn.
set -euo pipefail
. "$SCRIPTS/launcher/lib.sh"

write_module 'WARN_ON(level == 3)'
softefa vm --check --module-src m -- cat /sys/module/sample/parameters/level
softefa vm --check --module m/sample.ko --append sample.level=3 -- echo ran
