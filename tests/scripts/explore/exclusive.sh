#!/usr/bin/env bash
# This explores a command whose second and third runs fail, as if they had collided.
set -euo pipefail

# shellcheck disable=SC2016
softefa explore --jobs 2 -- sh -c 'mkdir 1 || { ! mkdir 2 && ! mkdir 3; } && exec "$@"' - "$@"
