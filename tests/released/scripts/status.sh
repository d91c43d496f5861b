#!/usr/bin/env bash
# Prints a status that has a value in every field, and leaves a report like it in report.json.
set -euo pipefail

head -c 32 /dev/urandom | base64 >key
softefa serve --fabric far --listen 127.0.0.1:7001 --key-file key &
softefa status --fabric far --wait 500 >&2
softefa run --fabric far --node remote -- true
# Nothing listens on the second port, which gives that peer a problem.
softefa serve --fabric near --peer 127.0.0.1:7001 127.0.0.1:7002 --key-file key &
until softefa status --fabric near --json 2>/dev/null | grep '"remote"' >&2; do sleep 0.05; done
softefa run --fabric near --nodes 2 --instance p5en.48xlarge --cards 1 --gpus --fault jitter=1us --fault delay=1us \
	--seed 7 --report report.json -- traffic everything 'softefa status --json'
