#!/usr/bin/env bash
# Prints the exit status of each command line. Together they use every option that needs no guest.
set -euo pipefail

try() {
	local status=0
	bash -c "$1" >&2 || status=$?
	echo "$status $1"
}

try 'softefa --version'
try 'softefa'
try 'softefa run --no-such-option -- true'
try 'softefa run -- true'
try 'softefa run true'
try 'softefa run -- sh -c "exit 42"'
try 'softefa run -- sh -c "kill -TERM \$\$"'
try 'softefa run --timeout 0.1 -- sleep 600'
try 'softefa run -- /etc/passwd'
try 'softefa run -- no-such-program'
try 'softefa run --require-traffic -- true'
try 'softefa run -- traffic misuse'
try 'softefa run --check -- traffic misuse'
try 'softefa run --check --allow buffer-changed -- traffic misuse'
try 'softefa pair --server "exit 42" --client true'
try 'softefa doctor'
try 'softefa doctor -- no-such-program'
try 'softefa instances'
try 'softefa instances no-such-type'
try 'softefa dissector'
try 'softefa status'
try 'softefa vfio-user --socket card --node guest --admin-api 0.2 --timeout 0.1'

common='--nodes 2 --instance p5en.48xlarge --cards 1 --gpus --no-shm --fault delay=1us --chaos --realistic --seed 7'
common+=' --check --allow flushed --capture out.pcapng --report out.json --require-traffic --timeout 500 --quiet'
touch empty.toml
try "softefa run --node node0 --fabric own --config empty.toml $common -- traffic reach node1"
pingpong='fi_pingpong -p efa -e rdm -S 64 -I 1'
try "softefa pair --node left --node right $common -- $pingpong"
try "softefa pair --server '$pingpong; sleep 600' --client '$pingpong {server}' --stop-server -q"

softefa serve --nodes 2 --cards 1 --check --capture hub.pcapng &
try 'softefa status --wait 500'
try 'softefa serve'
try 'softefa fault add --seed 7 loss=1% delay=1us'
try 'softefa fault list'
try 'softefa fault clear 99'
try 'softefa fault clear'
try 'softefa docker-args --node new --instance p5.48xlarge --cards 2'
kill -TERM $!
status=0
wait $! || status=$?
echo "$status softefa serve, after SIGTERM"
