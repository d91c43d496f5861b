#!/usr/bin/env bash
# This is the step of action.yml, which sets its variables.
set -euo pipefail

if [ "$WITH_RDMA_CORE" = true ]; then
	sudo apt-get update -q
	sudo apt-get install -qy ibverbs-providers ibverbs-utils libfabric-bin
fi
if [ -z "$PACKAGE" ]; then
	# A release has a wheel, which installs in seconds. Any other version is built, which takes minutes.
	PACKAGE=$GITHUB_ACTION_PATH
	wheels=$(mktemp -d)
	if [[ $VERSION = v* ]] && gh release download "$VERSION" -R "$REPOSITORY" -p "*_$(uname -m).whl" -D "$wheels"; then
		PACKAGE=$(echo "$wheels"/*.whl)
	fi
fi
python3 -m pip install -- "$PACKAGE"
