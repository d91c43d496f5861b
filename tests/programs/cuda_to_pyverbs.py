"""Allocates with NVIDIA's own bindings on two nodes, and sends from one GPU to the other with pyverbs."""

import ctypes
import multiprocessing
import os

from cuda.bindings import driver
from pyverbs import enums
from pyverbs.addr import AH, AHAttr, GlobalRoute
from pyverbs.cq import CQ
from pyverbs.device import Context, get_device_list
from pyverbs.mr import MR, DmaBufMR
from pyverbs.pd import PD
from pyverbs.providers.efa.efadv import SRDQP
from pyverbs.qp import QPAttr, QPCap, QPInitAttr
from pyverbs.wr import SGE, RecvWR, SendWR

SIZE = 8192
MESSAGE = bytes(range(256)) * (SIZE // 256)


def call(function, *arguments):
    status, *results = function(*arguments)
    assert status == driver.CUresult.CUDA_SUCCESS, (function, status)
    return results[0] if results else None


def side(node, pipe):
    os.environ["SOFTEFA_NODE"] = node
    call(driver.cuInit, 0)
    device = call(driver.cuDeviceGet, 3)
    assert call(driver.cuDeviceGetPCIBusId, 13, device).startswith(b"0000:73:00.0")
    call(driver.cuCtxCreate, None, 0, device)
    stream, memory = call(driver.cuStreamCreate, 0), call(driver.cuMemAlloc, SIZE)
    assert call(driver.cuPointerGetAttribute, driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, memory) == 3

    context = Context(name=get_device_list()[0].name.decode())
    pd, cq = PD(context), CQ(context, 8)
    qp = SRDQP(pd, QPInitAttr(qp_type=enums.IBV_QPT_DRIVER, scq=cq, rcq=cq, cap=QPCap(4, 4, 1, 1), sq_sig_all=1))
    for state, mask in [
        (enums.IBV_QPS_INIT, enums.IBV_QP_PKEY_INDEX | enums.IBV_QP_PORT | enums.IBV_QP_QKEY),
        (enums.IBV_QPS_RTR, 0),
        (enums.IBV_QPS_RTS, enums.IBV_QP_SQ_PSN),
    ]:
        qp.modify(QPAttr(qp_state=state, port_num=1), enums.IBV_QP_STATE | mask)
    if node == "node1":
        kind = driver.CUmemRangeHandleType.CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD
        fd = call(driver.cuMemGetHandleForAddressRange, memory, SIZE, kind, 0)
        mr = DmaBufMR(pd, SIZE, enums.IBV_ACCESS_LOCAL_WRITE, dmabuf=fd)
        qp.post_recv(RecvWR(num_sge=1, sg=[SGE(0, SIZE, mr.lkey)]))
        pipe.send((context.query_gid(1, 0).gid, qp.qp_num))
    else:
        call(driver.cuMemcpyHtoDAsync, memory, MESSAGE, SIZE, stream)
        call(driver.cuStreamSynchronize, stream)
        mr, (gid, number) = MR(pd, SIZE, 0, address=int(memory)), pipe.recv()
        peer = context.query_gid(1, 0)
        peer.gid = gid
        request = SendWR(num_sge=1, sg=[SGE(int(memory), SIZE, mr.lkey)])
        ah = AH(pd, attr=AHAttr(port_num=1, is_global=1, gr=GlobalRoute(dgid=peer)))
        request.set_wr_ud(ah, number, 0)
        qp.post_send(request)
    while not (completions := cq.poll()[1]):
        pass
    assert completions[0].status == enums.IBV_WC_SUCCESS
    back = ctypes.create_string_buffer(SIZE)
    call(driver.cuMemcpyDtoH, back, memory, SIZE)
    assert back.raw == MESSAGE
    qp.close()
    mr.close()
    context.close()
    print(node, "has the message", flush=True)


ends = multiprocessing.Pipe()
sides = [multiprocessing.get_context("fork").Process(target=side, args=it) for it in zip(["node0", "node1"], ends, strict=True)]
for process in sides:
    process.start()
for process in sides:
    process.join()
    assert process.exitcode == 0
