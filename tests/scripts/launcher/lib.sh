# shellcheck shell=bash
# These functions serve the cases of `softefa vm`.

await_file() {
	until [ -e "$1" ]; do sleep 0.1; done
}

# This fails if a process of the run or a file of its own is left.
nothing_is_left() {
	[ -z "$(grep -ls 'ld-linu[x]' /proc/[0-9]*/comm; ls /tmp)" ]
}

# write_module STATEMENT: writes the source of a module into `m`. Loading it runs that C statement.
write_module() {
	mkdir -p m
	echo 'obj-m += sample.o' >m/Kbuild
	cat >m/sample.c <<-END
		#include <linux/module.h>
		static int level;
		module_param(level, int, 0444);
		MODULE_LICENSE("GPL");
		MODULE_DESCRIPTION("a test");
		static int __init start(void) { $1; return 0; }
		module_init(start);
	END
}
