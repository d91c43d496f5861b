# shellcheck shell=bash
# This starts a hub, and waits until traffic flows on it from node1 to node0. The traffic outlasts the case.

softefa serve --fabric fab &
export SOFTEFA_FABRIC=fab
softefa status --wait 30 >/dev/null
softefa run -- ib_send_bw -c SRD -x 0 -F -s 4096 -D 500 >/dev/null &
until ss -Hltn | grep -q 18515; do sleep 0.1; done
softefa run --node node1 -- ib_send_bw -c SRD -x 0 -F -s 4096 -D 500 localhost >/dev/null &
until softefa status | grep -c 'node1 -> node0' >/dev/null; do sleep 0.1; done
