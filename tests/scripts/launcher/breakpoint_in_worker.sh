#!/usr/bin/env bash
# On the first boot only, a module waits for a worker that hits a breakpoint. The kernel hangs, and does not panic.
set -euo pipefail
. "$SCRIPTS/launcher/lib.sh"

# shellcheck disable=SC2016 # The dollar signs are the assembler's.
write_module 'char seen; static struct work_struct work;
	void hit(struct work_struct *it) { asm volatile("mov $112,%al; outb %al,$112; mov $90,%al; outb %al,$113; int3"); }
	asm volatile("mov $112,%%al; outb %%al,$112; inb $113,%%al" : "=a"(seen));
	INIT_WORK(&work, hit);
	if (seen != 90 && schedule_work(&work)) flush_work(&work)'
softefa vm --accel tcg --check --module-src m -- echo ran
