#!/usr/bin/env bash
# docker_args.sh ARGUMENT...: runs `softefa docker-args` beside a hub whose directory has a space in its name.
set -euo pipefail

softefa serve --fabric 'a b' &
softefa docker-args "$@"
