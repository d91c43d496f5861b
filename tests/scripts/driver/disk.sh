#!/usr/bin/env bash
# This boots a disk whose boot sector prints the id of the card, overwrites itself, and switches the machine off.
set -euo pipefail

as -o sector.o /mnt/programs/boot_sector.s
objcopy -O binary -j .text sector.o 'a disk, raw'
truncate -s 1M 'a disk, raw'
cp 'a disk, raw' before
softefa vm --disk 'a disk, raw' | tr -d '\000'
cmp before 'a disk, raw'
