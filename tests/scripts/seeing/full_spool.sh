#!/usr/bin/env bash
# This captures under a file size limit, which stops the spool as a full disk would, and lists the packets.
set -euo pipefail

softefa pair --capture out.pcapng --report report.json -- \
	bash -c 'trap "" XFSZ; ulimit -f 8192; exec "$@"' - ib_send_bw -c SRD -x 0 -F -s 8 -n 50000 >&2
softefa dissector >softefa.lua
tshark -X lua_script:softefa.lua -r out.pcapng -Y softefa
