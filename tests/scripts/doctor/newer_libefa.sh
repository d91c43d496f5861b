#!/usr/bin/env bash
# This examines a program that was linked with a newer libefa than the one that it finds.
set -euo pipefail

# build_libefa VERSION
build_libefa() {
	echo "$1 { global: *; };" >versions
	echo 'void efadv_query_cq(void) {}' | gcc -shared -xc - -Wl,--version-script=versions,-soname,libefa.so.1 -o libefa.so.1
}

build_libefa EFA_1.4
echo 'void efadv_query_cq(void); int main(void) { efadv_query_cq(); }' >main.c
gcc main.c libefa.so.1 -Wl,-rpath,"$PWD"
build_libefa EFA_1.3
softefa doctor ./a.out
