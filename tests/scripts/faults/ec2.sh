#!/usr/bin/env bash
# ec2.sh GROUP ZONE0 ZONE1 ARGUMENT...: runs `softefa pair` on two nodes that are in that security group and those zones.
set -euo pipefail

cat >ec2.toml <<END
faults = ["timeout=100ms"]

[[security_group]]
name = "efa"
allow = ["efa"]

[[security_group]]
name = "default"
[[node]]
name = "node0"
security_group = "$1"
zone = "$2"
[[node]]
name = "node1"
security_group = "$1"
zone = "$3"
END
softefa pair --config ec2.toml "${@:4}"
