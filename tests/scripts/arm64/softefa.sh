#!/bin/sh
# softefa.sh ARGUMENT...: in an arm64 guest, runs that build of softefa without root.
exec setpriv --reuid 65534 --regid 65534 --clear-groups env PATH="/mnt/aarch64/bin:$PATH" softefa "$@"
