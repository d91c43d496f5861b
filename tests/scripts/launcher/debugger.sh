#!/usr/bin/env bash
# This asks a waiting guest's GDB stub for the instruction pointer, and then lets the guest run.
set -euo pipefail

stub() {
	grep -o '/tmp/[^ ]*/gdb' said
}

softefa vm --gdb -- echo ran 2>said &
until [ -S "$(stub)" ]; do sleep 0.1; done
python3 - "$(stub)" <<'END'
import socket, sys
stub = socket.socket(socket.AF_UNIX)
stub.connect(sys.argv[1])
stub.sendall(b'$p10#d1')
answer = b''
while b'#' not in answer:
    answer += stub.recv(99)
print(answer.decode(), flush=True)
stub.sendall(b'+$D#44')
stub.recv(99)
END
wait $!
