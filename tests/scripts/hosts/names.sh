#!/usr/bin/env bash
# Inside a run of two nodes, this prints each node's names and address, and counts the boot ids.
set -euo pipefail

for node in node0 node1; do
	ssh $node 'echo $(hostname) $(uname -n) $(hostname -f) $(hostname -i) $(cat /etc/hostname)'
done
ssh -o BatchMode=yes me@127.239.0.2 hostname
python3 -c "import socket as s
print(s.gethostbyname_ex('node1'), s.gethostbyaddr('127.239.0.2')[0], s.getnameinfo(('127.239.0.1', 7), s.NI_NUMERICSERV))"
for host in 'ssh node0' 'ssh node1' 'ssh node1' 'env -u SOFTEFA_HOSTS'; do
	$host cat /proc/sys/kernel/random/boot_id
done | sort -u | wc -l
