#!/usr/bin/env bash
# Prints what is at each path that containers and the examples rely on. It runs under fabric.sh.
set -euo pipefail

cd "$SOFTEFA_FABRIC"
stat -c 'the directory has mode %a' .
stat -Lc '%n is a %F with mode %a' softefa-hub{,/shims/node{0,1}.{so,preload}}
stat -c '%n is a %F' softefa-hub/{socket,nodes/node0/{sys,dev}}
grep -H . softefa-hub/shims/node{0,1}.preload
# A container has no variable of softefa's, so the path of the library alone must give it its node.
for node in node0 node1; do
	own=$(softefa run --node $node -- ibv_devices)
	preloaded=$(env -i LD_PRELOAD="$PWD/softefa-hub/shims/$node.so" ibv_devices)
	if [[ $own == *rdmap* && $preloaded == "$own" ]]; then
		echo "softefa-hub/shims/$node.so gives the cards of $node"
	fi
done
