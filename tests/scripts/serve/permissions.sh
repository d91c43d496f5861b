#!/usr/bin/env bash
# This joins a fabric whose directory gives no permission, and then one whose directory may only be searched.
set -euo pipefail

softefa serve --fabric fab &
softefa status --fabric fab --wait 60
chmod 0 fab
softefa status --fabric fab && exit 1
chmod 100 fab
softefa run --fabric fab -- ibv_devices
chmod 700 fab
