#!/usr/bin/env bash
# junit.sh PROGRAM BUG ARGUMENT...: runs softefa as under GitHub Actions, with the program under a hostile name as
# its command. It prints the cases of the JUnit file, as an XML parser reads them.
set -euo pipefail

name=$'<&\n::stop::%0A\e'
cp "$(command -v "$1")" "$name"
GITHUB_ACTIONS=true GITHUB_WORKSPACE=/mnt softefa "${@:3}" --junit junit.xml -- "./$name" "$2" >&2 || true
python3 -c '
from xml.etree import ElementTree
for case in ElementTree.parse("junit.xml").iter("testcase"):
    print(case.get("name"), *(f"[{it.tag}] {it.text}" for it in case))'
