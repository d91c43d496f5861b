#!/bin/sh
# removal.sh PROGRAM: has the card removed under that program, and uses the card again once it is back.
set -eu

"$1"
until ibv_devinfo >/dev/null 2>&1; do sleep 0.2; done
"$1" 'it is back'
