"""Each test here runs a small suite under the plugin, as a user would."""

import re
import shutil

import pytest

PRELUDE = """
import ctypes, os, subprocess, sys
import pytest
import softefa

BUGS = os.environ["BUGS"]
SENDER = ["ib_send_bw", "-c", "SRD", "-x", "0", "-F", "-s", "64", "-n", "100"]

def stream(fabric, port=18515, *words, **options):
    command = [*SENDER, "-p", str(port), *words]
    server = fabric.node(0).start(command, port=port)
    fabric.node(1).run([*command, "node0"], **options)
    assert server.wait() == 0
"""


@pytest.fixture
def suite(pytester):
    def run(source, *arguments):
        pytester.makepyfile(test_it=PRELUDE + "\n".join(line[4:] for line in source.splitlines()))
        return pytester.runpytest_subprocess("--strict-markers", *arguments, timeout=300)

    return run


def test_each_test_has_its_own_fabric_under_xdist(suite):
    source = """
    @pytest.mark.parametrize("port", range(19000, 19004))
    def test_it(fabric, port):
        stream(fabric, port)
        assert fabric.traffic().send == softefa.Amount(operations=100, bytes=6400)
        assert fabric.traffic(source=fabric.node(0)).send.bytes == 0
        assert fabric.node(0).counter("recv_bytes") == 6400
    """
    suite(source, "-n2").assert_outcomes(passed=4)


def test_markers_describe_the_fabric_and_the_closest_wins(suite):
    source = """
    pytestmark = pytest.mark.softefa(nodes=3, instance="p4d.24xlarge")

    @pytest.mark.softefa(instance="p5en.48xlarge", gpus=True)
    def test_it(fabric, monkeypatch):
        monkeypatch.setenv("PATH", "/later:" + os.environ["PATH"])
        script = "hostname; ls /dev/infiniband | wc -l; nvidia-smi -L | wc -l; echo $PATH | grep -c /later"
        result = fabric.node(2).run(["sh", "-c", script], capture_output=True, text=True)
        assert result.stdout.split() == ["node2", "16", "8", "1"]
        with pytest.raises(IndexError, match="nodes=3"):
            fabric.node(3)
    """
    suite(source).assert_outcomes(passed=1)


def test_a_fault_lasts_for_its_block(suite):
    source = """
    def test_it(fabric):
        with fabric.fault("status=7,nth=1"), pytest.raises(subprocess.CalledProcessError):
            stream(fabric)
        assert "injected-fault" in [it.kind for it in fabric.findings()]
        with fabric.fault("block"):
            pass
        stream(fabric, 18516)
        with pytest.raises(softefa.Error, match="loss"), fabric.fault("los=1%"):
            pass
    """
    suite(source).assert_outcomes(passed=1)


def test_misuse_fails_its_own_test_and_is_in_its_report(suite):
    source = """
    def test_bug(fabric):
        fabric.node(0).run([BUGS, "early_deregistration"])

    def test_fixed(fabric):
        fabric.node(0).run([BUGS, "early_deregistration", "fixed"])

    @pytest.mark.softefa(allow="early-deregistration")
    def test_allowed(fabric):
        test_bug(fabric)

    @pytest.mark.softefa(check=False)
    def test_unchecked(fabric):
        test_bug(fabric)

    def test_error(fabric):
        fabric.node(0).run([BUGS, "too_long"])
        assert False
    """
    result = suite(source)
    result.assert_outcomes(passed=3, failed=2)
    result.stdout.fnmatch_lines(["*test_bug*", "misuse?early-deregistration? node0 *", "*deregistered in *bugs.c:*"])
    result.stdout.fnmatch_lines(["*test_error*", "*softefa call*", "error?too-long? *8929 bytes*", "  fix: *"])


def test_a_time_out_explains_the_hang_and_nothing_is_left(suite, pytester):
    source = """
    @pytest.mark.softefa(faults="timeout=1h")
    def test_it(fabric):
        open("pid", "w").write(fabric.node(0).run("sleep 600 >&- & echo $!", shell=True, text=True, stdout=-1).stdout)
        with fabric.fault("block"):
            command = [*SENDER]
            fabric.node(0).start(command, port=18515)
            client = fabric.node(1).start([*command, "node0"])
            while not fabric.node(1).counter("retrans_pkts"):
                assert client.poll() is None
            fabric.node(1).run(["sleep", "600"], timeout=3)
    """
    result = suite(source)
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["E *Hang: sleep 600 timed out after 3 s; the likeliest cause: the rule `block` drops*"])
    status = pytester.path / "/proc" / (pytester.path / "pid").read_text().strip() / "stat"
    assert not status.exists() or " Z " in status.read_text()


def test_an_unmet_demand_and_bad_markers_say_why(suite):
    source = """
    @pytest.mark.softefa(require="write")
    def test_demand(fabric):
        stream(fabric)

    @pytest.mark.softefa(instance="p5.49xlarge")
    def test_instance(fabric):
        pass

    @pytest.mark.softefa(nodes=2)
    def test_no_fixture():
        pass
    """
    result = suite(source)
    result.assert_outcomes(passed=1, errors=3)
    result.stdout.fnmatch_lines(["*there was no RDMA write*", "*did you mean*", "*which this test does not take*"])


@pytest.mark.parametrize("workers", ["-n0", "-n2"])
def test_the_test_process_gets_a_card(suite, workers):
    source = """
    verbs = ctypes.CDLL("libibverbs.so.1")
    verbs.ibv_get_device_list(ctypes.byref(count := ctypes.c_int()))

    def test_bug():
        subprocess.run([BUGS, "early_deregistration"], check=True)

    @pytest.mark.parametrize("turn", range(3))
    def test_card(turn):
        assert count.value == 2

    def test_a_fabric_is_still_its_own(fabric):
        stream(fabric)
        assert fabric.traffic().send.bytes == 6400
    """
    result = suite(source, workers, "--softefa", "--softefa-options=--cards 2")
    result.assert_outcomes(passed=4, failed=1)
    result.stdout.fnmatch_lines(["*test_bug*", "softefa found misuse of the card:", "misuse?early-deregistration? *"])
    suite(source, workers, "-ktest_card").assert_outcomes(failed=3)


def test_chaos_prints_one_seed_which_every_fabric_has(suite, pytester):
    source = """
    @pytest.mark.parametrize("port", [19000, 19001])
    def test_it(fabric, port):
        stream(fabric, port, "-n", "500")
        assert fabric.node(1).counter("retrans_pkts") > 0
        with open(f"rules{port}", "w") as rules:
            subprocess.run([os.path.dirname(sys.executable) + "/softefa", "fault", "list", "--fabric", fabric.directory], stdout=rules)
    """
    result = suite(source, "--softefa-chaos", "-n2", "-q")
    result.assert_outcomes(passed=2)
    [seed] = set(re.findall(r"--softefa-seed=(\d+)", result.stdout.str()))
    assert all(f"seed {seed}" in (pytester.path / f"rules{port}").read_text() for port in (19000, 19001))
    suite(source, "--softefa-chaos", "--softefa-seed=7", "-k19000").assert_outcomes(passed=1)
    assert "seed 7\n" in (pytester.path / "rules19000").read_text()


def test_the_examples_own_fixture_still_works(pytester, monkeypatch):
    shutil.copytree("/mnt/examples/pytest", pytester.path, dirs_exist_ok=True)
    monkeypatch.setenv("PATH", "/mnt/bin", prepend=":")
    pytester.runpytest_subprocess(timeout=300).assert_outcomes(passed=2)
