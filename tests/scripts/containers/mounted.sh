#!/usr/bin/env bash
# In a container, a static busybox finds the card beside the container's own devices, and sees a counter move.
set -euo pipefail
. "$SCRIPTS/containers/lib.sh"

read -ra cards <<<"$(softefa docker-args --fabric fab --mount)"
docker run --rm --label "$id" --network "$id" --user 1000 --cap-drop ALL "${cards[@]}" \
	-v /bin/busybox:/bin/busybox:ro -v "$STAGE:/mnt:ro" softefa-test-debian13 sh -ec '
	busybox ls /dev/infiniband /sys/class/net/ /sys/class/mem/null/dev | xargs
	/mnt/scripts/mounts/counter.sh "$@"' - "$@"
