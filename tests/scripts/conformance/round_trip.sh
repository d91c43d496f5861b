#!/usr/bin/env bash
# round_trip.sh PROFILE: records a machine, makes a profile of it, and records that. Nothing may differ.
set -euo pipefail

softefa run --quiet --instance "$1" -- softefa conformance record --also exhaustion first.json
softefa conformance profile first.json | tee made.toml
softefa conformance compare --instance made.toml first.json
softefa run --quiet --instance made.toml -- softefa conformance record --also exhaustion second.json
softefa conformance profile second.json | diff made.toml -
