#!/usr/bin/env bash
# This uses up a hub's descriptors with idle connections, and joins it once they have closed.
set -euo pipefail

(ulimit -n 40 && exec softefa serve) &
softefa status --wait 60
python3 - <<'END'
import os, socket, subprocess
os.chdir('softefa-fabric/softefa-hub')
callers = [socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) for _ in range(40)]
for caller in callers:
    caller.connect('socket')
assert subprocess.run(['softefa', 'status', '--fabric', '..']).returncode == 125
END
softefa run --fabric softefa-fabric -- ibv_devinfo
