#!/bin/sh
# In one boot of a guest, this fails each admin command of the driver's in turn, and each allocation if the kernel can:
#
#   softefa vm --check --coverage cov --fault admin-timeout=1500ms -- ./error-paths.sh
set -eu

# Compiling takes minutes under KASAN, so a run on the stock kernel may leave the program here.
[ -x every_verb ] || cc -o every_verb "$(dirname "$0")/every_verb.c" -libverbs -lefa
./every_verb
driver=/sys/bus/pci/drivers/efa
card=$(basename $driver/0000:*)

unbind() {
	[ ! -e "$driver/$card" ] || echo "$card" >$driver/unbind
}
rebind() {
	unbind
	echo "$card" 2>/dev/null >$driver/bind || true
}
# under RULE COMMAND: runs it with that rule in force, and then puts the card right.
under() {
	echo "$1" | tee /dev/kmsg
	rule=$(softefa fault add "$1")
	"$2" || true
	softefa fault clear "$rule"
	case $1 in *,fail*) [ -e "$driver/$card" ] || [ "$2" = rebind ] || rebind ;; *) rebind ;; esac
}

for command in alloc_uar alloc_pd create_cq reg_mr create_ah create_qp modify_qp query_qp get_stats \
	destroy_qp destroy_ah dereg_mr destroy_cq dealloc_pd dealloc_uar; do
	under "admin=$command,fail,nth=1" ./every_verb
done
for nth in 2 3; do
	under "admin=reg_mr,fail=EINVAL,nth=$nth" ./every_verb
done
for nth in 1 2 3 4 5 6 7 8; do
	under "admin=get_feature,fail=EOPNOTSUPP,nth=$nth" rebind
done
for rule in set_feature,fail,nth=1 set_feature,fail,nth=2 set_feature,fail,nth=3 create_eq,fail,nth=2; do
	under "admin=$rule" rebind
done
rebind
under admin=destroy_eq,fail rebind
for rule in event=fatal admin=alloc_pd,completion=lost admin=alloc_pd,completion=repeated \
	admin=alloc_pd,completion=malformed interrupt=lost reset; do
	under "$rule" ./every_verb
done
for rule in silent all-ones admin=get_feature,completion=lost; do
	under "$rule" rebind
done

if [ -e /proc/self/fail-nth ]; then
	for allocator in /sys/kernel/debug/failslab /sys/kernel/debug/fail_page_alloc; do
		echo N >$allocator/ignore-gfp-wait
		echo 0 >$allocator/verbose
	done
	echo 0 >/sys/kernel/debug/fail_page_alloc/min-order
	# A driver uses the general caches. The kernel's own would use up most of the count.
	echo Y >/sys/kernel/debug/failslab/cache-filter
	for cache in /sys/kernel/slab/kmalloc-*; do
		echo 1 >"$cache/failslab"
	done
	./every_verb allocations
	for nth in $(seq 50); do
		unbind
		echo "allocation $nth of a probe" >/dev/kmsg
		# shellcheck disable=SC2016 # The inner shell expands these.
		sh -c 'exec 3>"$2"; echo "$0" >/proc/self/fail-nth; echo "$1" >&3' "$nth" "$card" $driver/bind 2>/dev/null || true
	done
	rebind
fi
./every_verb
