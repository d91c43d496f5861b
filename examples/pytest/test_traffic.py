import socket
import subprocess

import pytest


@pytest.mark.parametrize("size", [64, 4096])
def test_the_counters_show_this_tests_traffic_alone(fabric, size):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    sender = ["timeout", "60", "ib_send_bw", "-c", "SRD", "-x", "0", "-F", "-s", str(size), "-n", "100", "-p", port]
    with subprocess.Popen(sender, env=fabric.env("node0")) as server:
        while subprocess.run([*sender, "127.0.0.1"], check=False, env=fabric.env("node1")).returncode:
            assert server.poll() is None
    assert server.returncode == 0
    assert fabric.counter("node1", "send_bytes") == 100 * size
