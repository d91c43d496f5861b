#!/usr/bin/env bash
# The first run's command ends while a second run still uses its fabric, whose directory has a file of the user's.
set -euo pipefail
. "$SCRIPTS/command/lib.sh"

mkdir fabric
touch fabric/mine
softefa run --fabric fabric -- sh -c 'touch hosting; until [ -e joined ]; do sleep 0.01; done' 2>log &
await_file hosting
softefa run --fabric fabric --node b -- sh -c 'touch joined; until grep -q serving log; do sleep 0.01; done; ibv_devinfo'
wait $!
[ "$(ls fabric)" = mine ]
