import json
import os
import shutil
import subprocess
import sys

import psutil
import pytest

from oddfleet import Error
from oddfleet.launch.emulate import Wire, Wiring, read_sites, read_wiring
from tests.launch.scripts import write_script


@pytest.fixture
def _delay_lines():
    tools = all(map(shutil.which, ("ip", "wirefilter", "unshare"))) and os.access("/dev/net/tun", os.W_OK)
    probe = ["unshare", "--net", "--mount", "true"]
    if sys.platform != "linux" or os.geteuid() or not tools or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("delayed links need root, iproute2 and vde2")


@pytest.mark.thorough
def test_flags_become_wires():
    assert read_wiring(2) is None
    assert read_wiring(3, mbit=10, delay_ms=0) == Wiring((1, 1, 1), 10)
    assert read_wiring(4, read_sites("2, 1,1"), 100, 50, ["2-0: mbit=10", "1-2:delay=0,mbit=100"]) == Wiring(
        (2, 1, 1), 100, {(0, 1): Wire(None, 50), (0, 2): Wire(10, 50), (1, 2): Wire(100, 0)}
    )


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"sites": (2, 2)}, "--sites has 4 ranks and --speeds has 3"),
        ({"delay_ms": -1}, "--delay is in milliseconds"),
        ({"delay_ms": 0.05}, "--delay is in milliseconds"),
        ({"delay_ms": float("nan")}, "--delay is in milliseconds"),
        ({"links": ["0-1"]}, "as in 0-1:mbit=10,delay=80"),
        ({"links": ["0-3:delay=5"]}, "no pair of the 3 sites"),
        ({"links": ["1-1:delay=5"]}, "no pair of the 3 sites"),
        ({"links": ["0-1:delay=5ms"]}, "with no unit"),
        ({"links": ["0-1:loss=1"]}, "has 'loss=1'"),
        ({"links": ["0-1:mbit=0"]}, "must be between"),
        ({"links": ["0-1:mbit=1", "1-0:delay=5"]}, "names 0-1 twice"),
        ({"links": ["0-1:mbit=20"], "mbit": 10}, "faster than --mbit 10"),
        ({"ranks": 17, "delay_ms": 5}, "16 sites at most"),
    ],
)
def test_bad_flags_are_refused(flags, message):
    with pytest.raises(Error, match=message):
        read_wiring(**{"ranks": 3} | flags)


@pytest.mark.thorough
@pytest.mark.parametrize("text", ["", "2", "2,0", "2;2", "a,b", "2,2,"])
def test_sites_are_counts_of_ranks(text):
    with pytest.raises(Error, match="as in 2,2"):
        read_sites(text)


@pytest.mark.thorough
@pytest.mark.usefixtures("_delay_lines")
def test_each_link_has_its_delay_and_rate_and_only_what_leaves_a_site_counts(start, tmp_path):
    script = write_script(
        tmp_path,
        """
        import psutil, socket

        def round_trip(peer, size):
            wait_for(f"listening{peer}")
            with socket.create_connection((f"10.77.0.{peer + 1}", 5000), 60) as line:
                began = time.monotonic()
                line.sendall(bytes(size))
                line.shutdown(socket.SHUT_WR)
                line.recv(1)
                return time.monotonic() - began

        if rank:
            with socket.create_server(("", 5000)) as server:
                note(f"listening{rank}")
                with server.accept()[0] as line:
                    while line.recv(1 << 16):
                        pass
        else:
            note("seconds", [round_trip(1, 3_000_000), round_trip(2, 1), round_trip(3, 500_000)])
            note("filters", [p.pid for p in psutil.Process(os.getppid()).children()])
        note(f"site{rank}", os.environ["ODDFLEET_SITE"])
        """,
    )
    flags = ["--sites", "2,1,1", "--delay", "40", "--link", "0-2:delay=0,mbit=16", "--json"]
    output, errors = start("emulate", *flags, "--", "python", script).communicate(timeout=100)
    noted = {path.name: json.loads(path.read_text()) for path in tmp_path.glob("[sf][ei]*")}
    assert len(noted) == 6, errors
    assert (noted["seconds"][1] > 0.079, noted["seconds"][2] > 0.15) == (True, True)
    assert [noted[f"site{rank}"] for rank in range(4)] == ["0", "0", "1", "2"]
    figures = json.loads(output)
    assert 500_000 < figures["site_bytes"][0] < 2_000_000 < 3_500_000 < figures["wire_bytes"][0]
    assert not any(map(psutil.pid_exists, noted["filters"]))


@pytest.mark.thorough
@pytest.mark.usefixtures("_delay_lines")
def test_measured_sites_send_a_gradient_over_the_slow_link_once(start, tmp_path):
    script = write_script(
        tmp_path,
        """
        import torch, oddfleet

        del os.environ["ODDFLEET_SITE"]
        torch.manual_seed(0)
        model = torch.nn.Linear(500, 500)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        loss = lambda model, x: model(x).square().mean()
        with oddfleet.Trainer(model, optimizer, loss, layout="data", sync="half") as trainer:
            for _ in range(8):
                trainer.step(torch.randn(8, 500))
            note(f"sites{rank}", trainer._group.sites)
        """,
    )
    output, errors = start("emulate", "--sites", "2,2", "--delay", "50", "--json", "--", "python", script).communicate()
    assert json.loads((tmp_path / "sites0").read_text()) == [[0, 1], [2, 3]], errors
    assert all(1 < sent / (8 * 500_000) < 1.3 for sent in json.loads(output)["site_bytes"])  # A ring sends 1.5 times.
