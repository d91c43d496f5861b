"""Has a verb refused with the GIL held, without it, and on a thread that is not the main one."""

import ctypes
import threading

from pyverbs.cq import CQ
from pyverbs.device import Context, get_device_list
from pyverbs.pyverbs_error import PyverbsError

verbs = ctypes.CDLL("libibverbs.so.1")
verbs.ibv_get_device_list.restype = ctypes.POINTER(ctypes.c_void_p)
verbs.ibv_open_device.restype = verbs.ibv_create_cq.restype = ctypes.c_void_p


def with_the_gil():
    CQ(Context(name=get_device_list()[0].name.decode()), 1 << 20)


def without_the_gïl():
    context = verbs.ibv_open_device(ctypes.c_void_p(verbs.ibv_get_device_list(None)[0]))
    for _ in range(1000):
        assert not verbs.ibv_create_cq(ctypes.c_void_p(context), 1 << 21, None, None, 0)


thread = threading.Thread(target=without_the_gïl)
thread.start()
while thread.is_alive():
    pass
try:
    with_the_gil()
except PyverbsError:
    print("refused")
