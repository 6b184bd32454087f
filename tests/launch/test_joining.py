"""Whole runs under `--join`: who gets in, over which network, and that those who don't leave the run as it was."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.launch import stranger, survivor
from tests.launch.hosts import emulated_hosts, lack
from tests.launch.scripts import ODDFLEET, write_script

pytestmark = pytest.mark.skipif(bool(lack()), reason=lack())
SECRET = "the secret of the machines that belong"
HELD_HALFWAY = """
import oddfleet, survivor, torch
from safetensors.torch import save_file

assert "ODDFLEET_SECRET" not in os.environ
torch.distributed.init_process_group("gloo")
torch.distributed.barrier()
model, optimizer, batches = survivor.build()
with oddfleet.Trainer(model, optimizer, survivor.loss) as trainer:
    for step, batch in enumerate(batches):
        if step == 6:
            note("halfway")
            wait_for("go on")
        trainer.step(batch)
    if state := trainer.state_dict():
        save_file(state, here / "weights.safetensors")
"""


def listening(hosts, host):
    """As ADDRESS:PORT, without loopback."""
    hosts.finish(ss := hosts.start(host, "ss", "-Hltn"))
    return [line.split()[3] for line in hosts.output(ss).splitlines() if not line.split()[3].startswith("127.")]


def rename_interface(hosts, host, name):
    for words in (["eth0", "down"], ["eth0", "name", name], [name, "up"]):
        hosts.ip(host, "link", "set", *words)


@pytest.mark.thorough
def test_a_stranger_before_or_during_a_run_gets_nothing_and_the_weights_are_undisturbed():
    def pry(*ports):
        process = hosts.start(2, sys.executable, stranger.__file__, *ports)
        heard = json.loads(hosts.wait_until(lambda: re.search(r"heard (.*)\n", hosts.output(process)), process)[1])
        for answer in (bytes.fromhex(each) for answers in heard.values() for each in answers):
            assert re.fullmatch(rb"(oddfleet gate 1\n.{32}\0*)?", answer, re.DOTALL)

    def join_without_the_secret():
        hosts.finish(process := hosts.start(2, *line, ODDFLEET_SECRET="a guess at what it might be"), status=2)
        assert "The secret in ODDFLEET_SECRET is wrong" in hosts.output(process)
        assert "host1" not in hosts.output(process)

    with emulated_hosts(3, ODDFLEET_SECRET=SECRET) as hosts:
        shutil.copy(survivor.__file__, hosts.shared)
        script = write_script(hosts.shared, HELD_HALFWAY)
        line = [*ODDFLEET, "run", "--trusted-network", "--nodes", "2:3", "--join", "host0", script]
        first = hosts.start(0, *line)
        hosts.wait_until(lambda: "Waiting" in hosts.output(first), first)
        assert listening(hosts, 0) == ["10.77.0.1:29400"]
        pry("10.77.0.1:29400")
        join_without_the_secret()

        second = hosts.start(1, *line)
        hosts.wait_until((hosts.shared / "halfway").exists, first, second)
        ports = listening(hosts, 0) + listening(hosts, 1)
        assert {port.split(":")[0] for port in ports} == {"10.77.0.1", "10.77.0.2"}
        pry(*ports)
        join_without_the_secret()

        (hosts.shared / "go on").touch()
        hosts.finish(first, second)
        weights = load_file(hosts.shared / "weights.safetensors")
        torch.testing.assert_close(weights, survivor.undisturbed(), rtol=0, atol=1e-9)
        assert not re.search("Restarting|Traceback|host2", hosts.output(first) + hosts.output(second))
        assert not any(SECRET.encode() in path.read_bytes() for path in hosts.root.rglob("*") if path.is_file())


@pytest.mark.thorough
@pytest.mark.parametrize("where", ["host0", "file"])
def test_a_plain_network_is_refused_and_a_vpn_is_used_with_the_first_machines_secret(where):
    with emulated_hosts(2, ODDFLEET_SECRET=None) as hosts:
        body = "from oddfleet.comm.connect import connect\nwith connect() as group: print(group.members[rank].address)"
        meeting = hosts.shared / "meet" if where == "file" else where
        line = [*ODDFLEET, "run", "--nodes", 2, "--join", meeting, write_script(hosts.shared, body)]
        refused = [hosts.start(host, *line, ODDFLEET_SECRET=SECRET) for host in range(2)]
        hosts.finish(*refused, status=2)
        for output in map(hosts.output, refused):
            assert re.search("unencrypted over eth0.*WireGuard or Tailscale.*--trusted-network", output)
            assert "Starting" not in output

        (hosts.shared / "meet").unlink(missing_ok=True)
        for host in range(2):
            rename_interface(hosts, host, "wg0")
        first = hosts.start(0, *line)
        hosts.wait_until(lambda: "Waiting" in hosts.output(first), first)
        assert "scp -p host0:" in hosts.output(first)
        hosts.finish(early := hosts.start(1, *line), status=2)
        assert "host1 has no secret" in hosts.output(early)
        shutil.copytree(hosts.disk(0) / ".config", hosts.disk(1) / ".config")
        hosts.finish(first, second := hosts.start(1, *line))
        assert "10.77.0.2\n" in hosts.output(second)
        assert Path(hosts.disk(0), ".config/oddfleet/secret").read_text().strip() not in hosts.story()


@pytest.mark.thorough
def test_a_host_that_knows_itself_as_loopback_keeps_only_the_address_that_the_others_call():
    with emulated_hosts(2) as hosts:
        hosts.ip(0, "addr", "add", "10.78.0.1/24", "dev", "eth0")
        (hosts.shared / "hosts").write_text("127.0.0.1 localhost\n127.0.1.1 host0\n")
        debian = ["sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', hosts.shared / "hosts"]
        script = write_script(hosts.shared, "note('began')\nwait_for('end')")
        line = [*ODDFLEET, "run", "--trusted-network", "--nodes", 2, "--join", "host0", script]
        launchers = hosts.start(0, *debian, *line), hosts.start(1, *line)
        hosts.wait_until((hosts.shared / "began").exists, *launchers)
        assert {port.split(":")[0] for port in listening(hosts, 0)} == {"10.77.0.1"}
        (hosts.shared / "end").touch()
        hosts.finish(*launchers)


@pytest.mark.thorough
def test_a_newcomer_whose_script_fails_or_that_lacks_the_vpn_is_turned_away_and_the_run_goes_on():
    with emulated_hosts(3, ODDFLEET_SILENCE_SECONDS="4") as hosts:
        body = "open('data.txt').close()\nnote('round ' + os.environ['ODDFLEET_ROUND'])\nwait_for('end')"
        script = write_script(hosts.shared, body)
        line = [*ODDFLEET, "run", "--nodes", "1:3", "--max-restarts", 0, "--join", hosts.shared / "meet", script]
        for host in range(2):
            rename_interface(hosts, host, "wg0")
        (hosts.disk(0) / "data.txt").touch()
        first = hosts.start(0, *line)
        hosts.wait_until((hosts.shared / "round 0").exists, first)
        for host, status, cause in ((1, 1, "FileNotFoundError"), (2, 2, "host2 would send")):
            hosts.finish(newcomer := hosts.start(host, *line), status=status)
            assert cause in hosts.output(newcomer)
            hosts.wait_until((hosts.shared / f"round {2 * host}").exists, first)
            assert f"Turned away host{host}: {cause}" in hosts.output(first)
        (hosts.shared / "end").touch()
        hosts.finish(first)
