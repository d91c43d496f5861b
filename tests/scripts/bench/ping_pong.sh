#!/usr/bin/env bash
# ping_pong.sh OPTION...: runs fi_pingpong over loopback, without softefa.
set -euo pipefail

fi_pingpong "$@" >/dev/null &
until ss -Hltn | grep -q 47592; do sleep 0.01; done
fi_pingpong "$@" 127.0.0.1
