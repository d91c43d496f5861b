#!/usr/bin/env bash
# This prints the status of a program whose shim has something to say to a pipe that nobody reads.
set -euo pipefail

softefa run -- python3 - <<'END'
import os, subprocess
reader, writer = os.pipe()
os.close(reader)
environment = {**os.environ, 'SOFTEFA_FABRIC': '/absent'}
print(subprocess.run(['test', '-e', '/dev/infiniband/uverbs0'], stderr=writer, env=environment).returncode)
END
