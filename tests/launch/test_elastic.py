"""Whole runs on emulated hosts with separate disks, of which one is switched off and comes back empty."""

import importlib.util
import json
import re
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from oddfleet.recipes.job.folder import saved_steps
from tests.launch import survivor
from tests.launch.hosts import RAY_HEAD, emulated_hosts, lack
from tests.launch.scripts import ODDFLEET, write_script
from tests.recipes.job.running import job, lines

pytestmark = pytest.mark.skipif(bool(lack()), reason=lack())
needs_ray = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs Ray")
EXAMPLES = Path(__file__).parents[2] / "examples"
QUICK = {"ODDFLEET_SILENCE_SECONDS": "4"}
TINY = {"length": 8, "batch_size": 6, "optimizer": "sgd", "lr": 0.01, "schedule": "constant", "warmup": 0}


def lose_and_regain(hosts, victim, restart, *launchers):
    """Returns the seconds until training went on."""
    hosts.wait_until((hosts.shared / "kill").exists, *launchers)
    hosts.switch_off(victim)
    (hosts.shared / "killed").touch()
    start = time.monotonic()
    hosts.wait_until((hosts.shared / "return").exists, *launchers)
    seconds = time.monotonic() - start
    hosts.switch_on(victim)
    restart()
    return seconds


def assert_survived(hosts, output, ranks):
    """On these numbers of ranks in turn. A busy machine may add rounds, but none starts over."""
    for layout in survivor.LAYOUTS:
        weights = load_file(hosts.shared / f"{layout}.safetensors")
        torch.testing.assert_close(weights, survivor.undisturbed(), rtol=0, atol=1e-9)
    starts = [json.loads(start) for start in re.findall(r"began (.*)", output)]
    resumed = [size for size, step in starts if step]
    assert (ranks[1] in resumed, resumed[-1]) == (True, ranks[2]), output
    assert "Traceback" not in output


def start_cluster(hosts, cpus):
    hosts.finish(hosts.start_ray(0, cpus[0]))
    hosts.finish(*(hosts.start_ray(host, count) for host, count in enumerate(cpus) if host))


def survive_through_join(where, victim, **env):
    with emulated_hosts(3, VICTIM=f"host{victim}", **env) as hosts:
        line = [*ODDFLEET, "run", "--trusted-network", "--nodes", "2:3", "--join", where or hosts.shared / "meet"]
        launchers = {}

        def start(host):
            launchers[host] = hosts.start(host, *line, "--ranks", 1 + (host == 1), survivor.__file__)

        for host in range(3):
            start(host)
        staying = [launchers[host] for host in range(3) if host != victim]
        seconds = lose_and_regain(hosts, victim, lambda: start(victim), *staying)
        hosts.finish(*launchers.values())
        output = "".join(map(hosts.output, staying))
        assert f"host{victim} stopped answering" in output
        assert_survived(hosts, output, (4, 2 if victim == 1 else 3, 4))
    return seconds


def survive_through_ray(**env):
    with emulated_hosts(3, VICTIM="host1", **env) as hosts:
        start_cluster(hosts, (1, 2, 1))
        script = shutil.copy(survivor.__file__, hosts.disk(0))  # The other nodes must be sent it.
        driver = hosts.start(0, *ODDFLEET, "run", "--ray", RAY_HEAD, "--nodes", "2:3", Path(script).name)
        seconds = lose_and_regain(hosts, 1, lambda: hosts.start_ray(1, 2), driver)
        hosts.finish(driver)
        assert_survived(hosts, hosts.output(driver), (3, 2, 3))
    return seconds


@pytest.mark.thorough
def test_data_and_sharded_survive_a_host_that_leaves_and_rejoins():
    survive_through_join("host0:29400", victim=1, **QUICK)


@pytest.mark.thorough
@needs_ray
def test_data_and_sharded_survive_a_ray_node_that_leaves_and_rejoins():
    survive_through_ray(**QUICK)


@pytest.mark.thorough
def test_training_goes_on_within_a_minute_of_losing_the_host_with_the_second_copy():
    seconds = survive_through_join("host0:29400", victim=1)
    print(f"went on after {seconds:.1f} s")
    assert seconds < 60


@pytest.mark.thorough
@needs_ray
def test_training_goes_on_within_a_minute_of_losing_a_ray_node():
    seconds = survive_through_ray()
    print(f"went on after {seconds:.1f} s")
    assert seconds < 60


@pytest.mark.thorough
def test_a_mistake_on_one_host_ends_all_with_its_cause_and_is_not_retried():
    with emulated_hosts(2, **QUICK) as hosts:
        script = write_script(hosts.shared, "print('ran')\ntime.sleep(600) if rank == 0 else 1 / 0")
        line = [*ODDFLEET, "run", "--trusted-network", "--nodes", 2, "--join", "host0", script]
        launchers = [hosts.start(host, *line) for host in range(2)]
        hosts.finish(*launchers, status=1)
        for output in map(hosts.output, launchers):
            assert (output.count("ran\n"), output.count("ZeroDivisionError")) == (1, 1)
            assert "Error on rank 1" in output


@pytest.mark.thorough
def test_a_spare_takes_the_place_of_a_host_that_is_stopped_though_the_first_knows_itself_as_loopback():
    with emulated_hosts(3, **QUICK) as hosts:
        (hosts.shared / "hosts").write_text("127.0.0.1 localhost\n127.0.1.1 host0\n")
        body = "from oddfleet.comm.connect import connect\nwith connect() as group, group.call('test'): pass\n"
        body += "note(os.uname().nodename)\nwait_for('host2')"
        line = [
            *ODDFLEET,
            "run",
            "--trusted-network",
            "--nodes",
            2,
            "--join",
            "host0",
            write_script(hosts.shared, body),
        ]
        debian = ["sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', hosts.shared / "hosts"]
        first, second = hosts.start(0, *debian, *line), hosts.start(1, *line)
        hosts.wait_until((hosts.shared / "host1").exists, first, second)
        spare = hosts.start(2, *line)
        hosts.wait_until(lambda: "Waiting" in hosts.output(spare), spare)
        second.terminate()
        hosts.finish(second, status=143)
        hosts.finish(first, spare)
        assert "host1 has left.\nRestarting on host0 (cpu), host2 (cpu)." in hosts.output(first)


@pytest.mark.thorough
@needs_ray
def test_a_ray_node_that_lacks_oddfleet_is_named():
    with emulated_hosts(2) as hosts:
        (hosts.shared / "oddfleet.py").write_text("raise ModuleNotFoundError(\"No module named 'oddfleet'\")")
        hosts.finish(hosts.start_ray(0, 0))
        hosts.finish(hosts.start_ray(1, 1, PYTHONPATH=str(hosts.shared)))
        hosts.finish(driver := hosts.start(0, *ODDFLEET, "train", "--ray", "auto"), status=2)
        assert re.search("host1 can't start ranks: .*No module named 'oddfleet'", hosts.output(driver))


@pytest.mark.thorough
@needs_ray
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine whose torch has no GPU")
def test_a_ray_node_whose_gpu_torch_lacks_works_on_its_cpu_and_is_turned_away_for_other_data():
    body = """
    from oddfleet.comm.collectives import require_same
    from oddfleet.comm.connect import connect

    with connect() as group, group.call("test"):
        require_same(group, "their data", {"the text": Path("data.txt").read_text()}, "Copy it.")
    """
    with emulated_hosts(2) as hosts:
        for host, text in enumerate(("fresh", "stale")):
            (hosts.disk(host) / "data.txt").write_text(text)
            hosts.finish(hosts.start_ray(host, 1, gpus=host))
        hosts.finish(driver := hosts.start(0, *ODDFLEET, "run", "--ray", "auto", write_script(hosts.shared, body)))
        story = r"on host1, its torch can use 0.*host1 \(cpu\).*Turned away host1.*stale.*Restarting on host0 \(cpu\)\."
        assert re.search(story, hosts.output(driver), re.DOTALL), hosts.story()


def tiny_train(data, *flags):
    settings = [f"--{name.replace('_', '-')}={value}" for name, value in TINY.items()]
    return [*ODDFLEET, "train", "--data", data, *settings, "--layout", "data", "--out", "run", *flags]


def assert_like_one_process(folder, data, steps, tmp_path):
    job(tmp_path / "alone", data, steps=steps, **TINY)
    weights, expected = (load_file(run / "model/model.safetensors") for run in (folder, tmp_path / "alone"))
    torch.testing.assert_close(weights, expected, rtol=0, atol=1e-4)
    assert [line["step"] for line in lines(folder / "metrics.jsonl")] == list(range(1, steps + 1))


@pytest.mark.thorough
def test_train_resumes_on_the_others_when_started_again_after_the_rendezvous_host_is_lost(tmp_path):
    with emulated_hosts(3, **QUICK) as hosts:
        data = Path(shutil.copy(survivor.__file__, hosts.shared / "text.txt"))
        line = tiny_train(data, "--save-every", 3, "--trusted-network", "--nodes", "2:3", "--join")
        launchers = [hosts.start(host, *line, "host0", "--steps", 10**6) for host in range(3)]
        hosts.wait_until(lambda: saved_steps(hosts.disk(1) / "run") + saved_steps(hosts.disk(2) / "run"), *launchers)
        hosts.switch_off(0)
        hosts.finish(*launchers[1:], status=1)
        assert "start the command again" in hosts.output(launchers[1])

        saved = max(saved_steps(hosts.disk(1) / "run") + saved_steps(hosts.disk(2) / "run"))
        launchers = [hosts.start(host, *line, "host2", "--steps", saved + 4) for host in (1, 2)]
        hosts.finish(*launchers)
        assert f"Resuming after step {saved}." in hosts.output(launchers[1])
        assert_like_one_process(hosts.disk(2) / "run", data, saved + 4, tmp_path)


NOTEBOOK = """
import os, sys, time, oddfleet, survivor

def train():
    model, optimizer, batches = survivor.build()
    with oddfleet.Trainer(model, optimizer, survivor.loss) as trainer:
        for batch in batches:
            trainer.step(batch)
        return os.environ["WORLD_SIZE"], trainer.state_dict()

size, state = oddfleet.run_on_ray(train)
errors = [(state[name] - value).abs().max() for name, value in survivor.undisturbed().items()]
print(size, "ranks, equal:", bool(max(errors) < 1e-9))
try:
    oddfleet.run_on_ray(lambda: 1 / 0, ranks=1, nodes=1)
except oddfleet.Error as error:
    print("raised", error)
"""


@pytest.fixture(scope="class")
def hosts():
    with emulated_hosts(3) as hosts:
        start_cluster(hosts, (1, 2, 1))
        yield hosts


@pytest.mark.thorough
@needs_ray
class TestOnThreeUnequalRayNodes:
    def test_a_notebooks_function_returns_what_one_process_gets_or_raises(self, hosts):
        shutil.copy(survivor.__file__, hosts.disk(0))
        hosts.finish(notebook := hosts.start(0, sys.executable, "-c", NOTEBOOK))
        assert re.search(r"3 ranks, equal: True.*raised .*ZeroDivisionError", hosts.output(notebook), re.DOTALL)

    def test_train_saves_at_ctrl_c_and_goes_on_to_what_one_process_gets(self, hosts, tmp_path):
        data = Path(shutil.copy(survivor.__file__, hosts.shared / "text.txt"))
        (hosts.disk(0) / "long.toml").write_text("steps = 1_000_000\nsave_every = 0")
        driver = hosts.start(0, *tiny_train(data, "--ray", "auto", "--config", "long.toml"))
        hosts.wait_until(lambda: "Step 1/1000000" in hosts.output(driver), driver)
        driver.send_signal(signal.SIGINT)
        hosts.finish(driver, status=130)
        (saved,) = saved_steps(hosts.disk(0) / "run")
        hosts.finish(hosts.start(0, *tiny_train(data, "--ray", "auto", "--steps", saved + 3)))
        assert_like_one_process(hosts.disk(0) / "run", data, saved + 3, tmp_path)

    def test_the_pipeline_example_runs_zb_h1_on_four_workers(self, hosts):
        driver = hosts.start(0, *ODDFLEET, "run", "--ray", "auto", "--ranks", 4, EXAMPLES / "pipeline.py")
        hosts.finish(driver)
        assert "host1 (cpu, cpu)" in hosts.output(driver)
        assert "Stage 3 ran FBFBFBFBWFBWFBWFBWFBWWWW" in hosts.output(driver)

    def test_the_trainer_runs_zb_h1_inside_four_ray_train_workers(self, hosts):
        pytest.importorskip("tensorboardX", reason="needs ray[train]")
        driver = hosts.start(0, sys.executable, EXAMPLES / "clusters/ray_train.py", RAY_ADDRESS=RAY_HEAD)
        hosts.finish(driver)
        assert float(re.search(r"accuracy ([\d.]+)%", hosts.output(driver))[1]) > 90
