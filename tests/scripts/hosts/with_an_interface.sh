#!/bin/sh
# with_an_interface.sh COMMAND...: gives the sandbox a network interface beside loopback, and then runs the command.
set -eu

ip link add type veth
ip address add 192.0.2.1/24 dev veth0
ip link set veth0 up
ip link set veth1 up
exec "$@"
