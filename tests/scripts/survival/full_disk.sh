#!/usr/bin/env bash
# This joins a hub while the small file system at /small is full, and again once there is room.
set -euo pipefail

softefa serve --fabric /small/fab &
softefa status --fabric /small/fab --wait 60
cat /dev/zero >/small/filler || true
softefa run --fabric /small/fab -- true && exit 1
rm /small/filler
softefa run --fabric /small/fab -- ibv_devinfo
