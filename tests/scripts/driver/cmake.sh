#!/usr/bin/env bash
# This boots a module from a CMake project that is made like amzn-drivers, edits it, and boots it again.
set -euo pipefail
. "$SCRIPTS/launcher/lib.sh"

mkdir cache
ln -s "$SOFTEFA_CACHE"/* cache
export SOFTEFA_CACHE=$PWD/cache
write_module 'level = FOUND'
mv m/Kbuild m/Kbuild.in
cat >m/CMakeLists.txt <<'END'
cmake_minimum_required(VERSION 3.10)
project(sample C)
set(KERNEL_DIR /lib/modules/none/build)
file(WRITE ${CMAKE_BINARY_DIR}/probe/Makefile "obj-m := sample.o\nccflags-y := -DFOUND=1")
file(COPY sample.c DESTINATION probe)
execute_process(COMMAND make -sC ${KERNEL_DIR} M=${CMAKE_BINARY_DIR}/probe modules COMMAND_ERROR_IS_FATAL ANY)
configure_file(sample.c sample.c COPYONLY)
configure_file(Kbuild.in Kbuild)
file(APPEND ${CMAKE_BINARY_DIR}/Kbuild "ccflags-y := -DFOUND=7")
END
softefa vm --module-src m -- cat /sys/module/sample/parameters/level
sed -i 's/FOUND/FOUND + 1/' m/sample.c
softefa vm --module-src m -- cat /sys/module/sample/parameters/level
ls m
