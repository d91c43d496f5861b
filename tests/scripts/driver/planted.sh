#!/usr/bin/env bash
# planted.sh BUG ARGUMENT...: boots `softefa vm ARGUMENT...` on that kernel's driver, with one bug added to it.
set -euo pipefail

case $* in
*'--kernel debug'*) kernel=6.12 ;;
*) kernel=latest ;;
esac
cp -r "$SOFTEFA_CACHE/kernel-$kernel".*/efa planted
cp planted/efa_verbs.c original.c
# within FUNCTION COMMAND: applies a command of sed's to one function.
within() {
	sed -i "/^[a-z].*[ *]$1(/,/^}/{$2
	}" planted/efa_verbs.c
}
case $1 in
write-after-free) within efa_reg_mr 's/kfree(mr);/& WRITE_ONCE(mr->umem, NULL);/' ;;
leaked-pins) within efa_reg_mr 's/^err_release:/& goto err_out;/' ;;
leaked-pd) within efa_dealloc_pd 's/efa_pd_dealloc(/if (0) &/' ;;
early-unpin) within efa_dereg_mr 's/err = efa_com_dereg_mr(/err = 1 ? 0 : efa_com_dereg_mr(/' ;;
missed-unmap) within efa_free_mapped 's/dma_unmap_single(/if (0) &/' ;;
lock-inversion)
	sed -i '0,/^#include "efa.h"/s//&\nstatic DEFINE_MUTEX(first); static DEFINE_MUTEX(second);/' planted/efa_verbs.c
	within efa_alloc_pd 's/return 0;/scoped_guard(mutex, \&first) scoped_guard(mutex, \&second) {} &/'
	within efa_dealloc_pd 's/return 0;/scoped_guard(mutex, \&second) scoped_guard(mutex, \&first) {} &/'
	;;
esac
cmp -s original.c planted/efa_verbs.c && exit 99
softefa vm --check --module-src planted --share /mnt/built --report report.json "${@:2}"
