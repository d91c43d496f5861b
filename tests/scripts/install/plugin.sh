#!/usr/bin/env bash
# plugin.sh newest|system BUGS: runs tests/python on the wheel and that pytest, in an environment that is not activated.
set -euo pipefail

options=()
[ "$1" = newest ] || options=(--system-site-packages)
python3 -m venv "${options[@]}" environment
environment/bin/pip install -q --no-index -f /mnt/dist -f "$SOFTEFA_CACHE/../python-wheels" softefa pytest pytest-xdist
cp -r /mnt/python tests
BUGS=/mnt/built/$2 PATH=/usr/bin environment/bin/python -m pytest -p pytester tests
