#!/usr/bin/env bash
# This uses `docker exec` while the hub runs, after it has stopped, and after it has started again.
set -euo pipefail
. "$SCRIPTS/containers/lib.sh"

start a node0 debian13 sleep 600
docker exec "$id-a" env -i /usr/bin/ibv_devinfo

kill "$hub"
wait "$hub"
docker exec "$id-a" ibv_devinfo && exit 1
# shellcheck disable=SC2046 # docker-args prints words for the shell to split.
docker run --rm $(softefa docker-args --fabric fab) softefa-test-debian13 true && exit 1

softefa serve --fabric fab &
hub=$!
softefa status --fabric fab --wait 60
docker exec "$id-a" ibv_devices
write_report
