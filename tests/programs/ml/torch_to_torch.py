"""torch_to_torch.py synchronized|hasty: a tensor on one node arrives in a tensor on another, through NIXL and UCX."""

import sys

from peers import BLOCK, BLOCKS, ORDER, pattern, run_pair
from with_nixl import Side


def start(name, pipe):
    import torch

    cache = torch.zeros((BLOCKS, BLOCK), dtype=torch.uint8, device="cuda")
    torch.cuda.synchronize()
    return Side(name, pipe, "UCX", cache.data_ptr(), "gpu"), cache


def target(pipe):
    side, cache = start("target", pipe)
    side.await_write()
    is_intact = (cache.cpu().numpy()[ORDER] == pattern(1)).all()
    print("the tensor is", "intact" if is_intact else "stale")
    side.close()


def initiator(pipe, _):
    import torch

    side, cache = start("initiator", pipe)
    source, stream = torch.from_numpy(pattern(1)).pin_memory(), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        cache.copy_(source, non_blocking=True)
    if sys.argv[1] == "synchronized":
        stream.synchronize()
    assert side.transfer("WRITE")
    side.close()
    return False


if __name__ == "__main__":
    run_pair(initiator, target)
