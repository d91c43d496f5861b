"""with_nixl.py BACKEND host|gpu plain|kill: NIXL writes shuffled blocks with a notification, and reads others."""

import sys
import time

from peers import BLOCK, BLOCKS, BUFFERS, ORDER, SIZE, kill_part_way, pattern, run_pair


class Side:
    """An agent with one registered buffer, which knows the agent at the other end of the pipe."""

    def __init__(self, name, pipe, backend, address, memory):
        from nixl_cu13._api import nixl_agent, nixl_agent_config

        self.pipe, self.address, self.kind = pipe, address, {"host": "DRAM", "gpu": "VRAM"}[memory]
        self.agent = nixl_agent(name, nixl_agent_config(backends=[backend]))
        self.registration = self.agent.register_memory([(address, SIZE, 0, "")], self.kind)
        pipe.send((name, self.agent.get_agent_metadata(), address))
        self.peer, metadata, self.remote = pipe.recv()
        self.agent.add_remote_agent(metadata)
        self.meet()

    def meet(self):
        self.pipe.send(None)
        while not self.pipe.poll(0.001):
            self.agent.update_notifs()
        self.pipe.recv()

    def blocks(self, base, order):
        return self.agent.get_xfer_descs([(base + block * BLOCK, BLOCK, 0) for block in order], self.kind)

    def transfer(self, operation):
        blocks = self.blocks(self.address, range(BLOCKS)), self.blocks(self.remote, ORDER)
        handle = self.agent.initialize_xfer(operation, *blocks, self.peer, operation.encode())
        state = self.agent.transfer(handle)
        while state == "PROC":
            time.sleep(0.001)
            state = self.agent.check_xfer_state(handle)
        handle.release()
        return state == "DONE"

    def await_write(self):
        while b"WRITE" not in self.agent.update_notifs().get(self.peer, []):
            time.sleep(0.001)

    def close(self):
        self.meet()
        self.agent.remove_remote_agent(self.peer)
        self.agent.deregister_memory(self.registration)


def start(name, pipe):
    backend, memory = sys.argv[1:3]
    buffer = BUFFERS[memory]()
    return Side(name, pipe, backend, buffer.address, memory), buffer


def target(pipe):
    side, buffer = start("target", pipe)
    side.await_write()
    assert (buffer.read()[ORDER] == pattern(1)).all()
    buffer.write(pattern(2))
    side.meet()
    side.close()


def initiator(pipe, child):
    side, buffer = start("initiator", pipe)
    buffer.write(pattern(1))
    assert side.transfer("WRITE")
    side.meet()
    assert side.transfer("READ")
    assert (buffer.read() == pattern(2)[ORDER]).all()
    print("the blocks are intact")
    if sys.argv[3] == "kill":
        from nixl_cu13 import _bindings

        kill_part_way(child)
        try:
            assert not side.transfer("READ")
        except (_bindings.nixlBackendError, _bindings.nixlRemoteDisconnectError):
            pass
        print("the transfer failed")
        return True
    side.close()
    return False


if __name__ == "__main__":
    run_pair(initiator, target)
