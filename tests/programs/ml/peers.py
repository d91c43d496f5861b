"""What the programs here share: two roles on two nodes, a pipe between them, and checked buffers."""

import ctypes
import multiprocessing
import os
import signal
import subprocess
import threading

import numpy as np

BLOCK, BLOCKS = 128 << 10, 64
SIZE = BLOCK * BLOCKS
# The initiator's block i is the target's block ORDER[i], as in a paged KV cache.
ORDER = np.random.default_rng(0).permutation(BLOCKS).tolist()


def pattern(seed):
    return np.random.default_rng(seed).integers(0, 256, (BLOCKS, BLOCK), dtype=np.uint8)


class HostBuffer:
    def __init__(self):
        self.array = np.zeros((BLOCKS, BLOCK), np.uint8)
        self.address = self.array.ctypes.data

    def write(self, blocks):
        self.array[:] = blocks

    def read(self):
        return self.array


class GpuBuffer:
    def __init__(self):
        self.cuda = ctypes.CDLL("libcudart.so.13")
        address = ctypes.c_void_p()
        assert self.cuda.cudaMalloc(ctypes.byref(address), ctypes.c_size_t(SIZE)) == 0
        self.address = address.value

    def copy(self, target, source):
        by_address = 4
        assert self.cuda.cudaMemcpy(ctypes.c_void_p(target), ctypes.c_void_p(source), SIZE, by_address) == 0

    def write(self, blocks):
        self.copy(self.address, blocks.ctypes.data)

    def read(self):
        blocks = np.empty((BLOCKS, BLOCK), np.uint8)
        self.copy(blocks.ctypes.data, self.address)
        return blocks


BUFFERS = {"host": HostBuffer, "gpu": GpuBuffer}


def kill_part_way(target):
    """Slows the link so that the next transfer would take minutes, and kills the target during it."""
    subprocess.run(["softefa", "fault", "add", "rate=1Mbps"], check=True)
    threading.Timer(0.5, os.kill, (target.pid, signal.SIGKILL)).start()


def on_node(node, role, *arguments):
    os.environ["SOFTEFA_NODE"] = node
    return role(*arguments)


def run_pair(initiator, target):
    """Runs the target in a child on node1, which the initiator may kill."""
    context = multiprocessing.get_context("spawn")
    near, far = context.Pipe()
    child = context.Process(target=on_node, args=("node1", target, far), daemon=True)
    child.start()
    far.close()
    has_killed = on_node("node0", initiator, near, child)
    child.join()
    assert child.exitcode == (-signal.SIGKILL if has_killed else 0), child.exitcode
