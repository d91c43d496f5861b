#!/usr/bin/env bash
# This runs examples/compose, with the hub's image built from packaging/Dockerfile.
set -euo pipefail

export COMPOSE_PROJECT_NAME=softefa-test-$$ IMAGE=softefa-test-debian13
export HUB_IMAGE=$COMPOSE_PROJECT_NAME
if docker compose version; then compose=(docker compose); else compose=(docker-compose); fi
compose+=(-f compose.yaml)
docker build -q -t "$HUB_IMAGE" --build-arg BASE=softefa-test-debian13 -f "$SOURCE/packaging/Dockerfile" "$STAGE/bin"

report=$PWD/report.json
cd "$SOURCE/examples/compose"
trap '"${compose[@]}" down -v; docker rmi "$HUB_IMAGE"' EXIT
"${compose[@]}" run -T --rm client
"${compose[@]}" exec -T hub softefa status --json >"$report"
