#!/usr/bin/env bash
# Prints the effect of each key of a release's config file. The argument is the release's folder.
set -euo pipefail

export SOFTEFA_FABRIC=fabric
softefa serve --config "$1/softefa.toml" &
softefa status --wait 500 --json >status.json
softefa fault list --json >rules.json
python3 - <<'END'
import json

status = json.load(open("status.json"))
for node in status["nodes"]:
    cards = sum(card["node"] == node["name"] for card in status["cards"])
    print(f"node {node['name']}: instance {node['instance']}, cards {cards}")
for rule in json.load(open("rules.json")):
    print(f"rule {rule['rule']}: seed {rule['seed']}")
END
for node in neighbour other-group other-zone; do
	result=$(softefa run --node node0 -- traffic reach $node)
	echo "from node0 to $node: $result"
done
