"""with_mooncake.py plain|kill: Mooncake's transfer engine writes shuffled blocks, and reads others."""

import sys

from peers import (
    BLOCK,
    BLOCKS,
    ORDER,
    SIZE,
    HostBuffer,
    kill_part_way,
    pattern,
    run_pair,
)


def start():
    from mooncake.engine import TransferEngine

    engine, buffer = TransferEngine(), HostBuffer()
    assert engine.initialize("127.0.0.1", "P2PHANDSHAKE", "efa", "") == 0
    assert engine.register_memory(buffer.address, SIZE) == 0
    return engine, buffer


def target(pipe):
    engine, buffer = start()
    pipe.send((f"127.0.0.1:{engine.get_rpc_port()}", buffer.address))
    pipe.recv()
    assert (buffer.read()[ORDER] == pattern(1)).all()
    buffer.write(pattern(2))
    pipe.send("filled")
    pipe.recv()


def initiator(pipe, child):
    engine, buffer = start()
    peer, base = pipe.recv()
    local = [buffer.address + block * BLOCK for block in range(BLOCKS)]
    batch = (peer, local, [base + block * BLOCK for block in ORDER], [BLOCK] * BLOCKS)
    buffer.write(pattern(1))
    assert engine.batch_transfer_sync_write(*batch) == 0
    pipe.send("written")
    pipe.recv()
    assert engine.batch_transfer_sync_read(*batch) == 0
    assert (buffer.read() == pattern(2)[ORDER]).all()
    print("the blocks are intact")
    if sys.argv[1] == "kill":
        kill_part_way(child)
        assert engine.batch_transfer_sync_read(*batch) != 0
        print("the transfer failed")
        return True
    pipe.send("done")
    return False


if __name__ == "__main__":
    run_pair(initiator, target)
