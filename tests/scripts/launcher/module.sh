#!/usr/bin/env bash
# module.sh STATEMENT: boots a guest with a module whose loading runs that C statement.
set -euo pipefail
. "$SCRIPTS/launcher/lib.sh"

write_module "$1"
softefa vm --module-src m -- true
