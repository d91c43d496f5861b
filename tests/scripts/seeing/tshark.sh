#!/usr/bin/env bash
# This captures a ping-pong under loss, and prints four fields of each packet.
set -euo pipefail

softefa pair --fault loss=5% --capture out.pcapng --report report.json -- fi_pingpong -p efa -e rdm -I 10 >&2
softefa dissector >softefa.lua
tshark -X lua_script:softefa.lua -r out.pcapng -Y softefa -T fields -e softefa.length -e frame.time_delta -e _ws.col.Info -e _ws.expert
