#!/usr/bin/env bash
# This asks for the variables of a fabric whose directory is mounted noexec.
set -euo pipefail

[ $# = 1 ] || exec unshare --map-root-user --mount "$0" inside
mkdir mounted
mount -t tmpfs -o noexec none mounted
softefa serve --fabric mounted/fab &
softefa env --fabric mounted/fab
