#!/usr/bin/env bash
# This loads a module that hits a breakpoint on the first boot only, and then one that does so on every boot.
set -euo pipefail
. "$SCRIPTS/launcher/lib.sh"

# A spare byte of the CMOS outlasts the reset.
# shellcheck disable=SC2016 # The dollar signs are the assembler's.
write_module 'char seen; asm volatile("mov $112,%%al; outb %%al,$112; inb $113,%%al" : "=a"(seen));
	if (level || seen != 90) asm volatile("mov $112,%al; outb %al,$112; mov $90,%al; outb %al,$113; int3")'
softefa vm --accel tcg --check --module-src m -- echo ran
softefa vm --accel tcg --module m/sample.ko --append sample.level=1 -- echo again
