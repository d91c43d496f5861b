#!/usr/bin/env bash
# This greets a hub with another version and with HTTP, and then lets a hub call a server of another version.
set -euo pipefail
. "$SCRIPTS/links/lib.sh"

one &
softefa status --fabric one --wait 60
for hello in 'softefa\n\x63\x00\x00\x00' 'GET / HTTP/1.0\r\n'; do
	exec 3<>/dev/tcp/127.0.0.1/7001
	printf %b "$hello" >&3
	head -c 12 <&3 | od -c
done
await_line one 'link protocol 99'
await_line one 'does not speak'
kill $!
wait

python3 - <<'END' &
import socket, time
server = socket.create_server(('127.0.0.1', 7001))
while peer := server.accept()[0]:
    peer.send(b'softefa\n\x63\0\0\0')
    time.sleep(0.3)
END
two &
await_line two 'link protocol 99'
