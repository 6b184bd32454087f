import json
import os
import subprocess
import sys

import pytest
import torch

from tests.launch.scripts import ODDFLEET, write_script

TRAINS = """
import torch, oddfleet

torch.manual_seed(0)
model = torch.nn.Linear(3, 1).double()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
batches = torch.randn(3, 8, 3, dtype=torch.float64)
with oddfleet.Trainer(model, optimizer, lambda model, x: model(x).square().mean(), shares=(3, 1)) as trainer:
    losses = [trainer.step(batch).loss for batch in batches]
note(f"losses{rank}", losses)
"""


def test_all_that_follows_the_script_is_the_scripts(oddfleet, tmp_path):
    script = write_script(tmp_path, "print(*sys.argv[1:])")
    arguments = "--help --debug -- --ranks 9"
    assert oddfleet("run", "--devices", "cpu,cpu,cpu", script, *arguments.split()) == (0, f"{arguments}\n" * 3, "")


def test_a_mistake_on_every_rank_is_shown_once(oddfleet, tmp_path):
    script = write_script(tmp_path, "import oddfleet\nraise oddfleet.Error('Mend this.')")
    status, _, err = oddfleet("run", "--devices", "cpu,cpu", script)
    assert status == 2
    assert err in {f"Error on rank {rank}: Mend this.\n" for rank in range(2)}
    assert oddfleet("run", "--debug", "--devices", "cpu,cpu", script).err.count("Traceback") == 1


def test_run_joins_the_ranks_that_are_there(tmp_path):
    script = write_script(tmp_path, "print(rank, os.environ['WORLD_SIZE'])")
    env = os.environ | {"RANK": "4", "WORLD_SIZE": "5"}
    assert subprocess.check_output([*ODDFLEET, "run", script], env=env, text=True) == "4 5\n"


def losses_of_one_process():
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 1).double()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in torch.randn(3, 8, 3, dtype=torch.float64):
        optimizer.zero_grad()
        (loss := model(batch).square().mean()).backward()
        optimizer.step()
        yield loss.item()


@pytest.mark.thorough
def test_the_same_script_trains_under_torchrun_on_two_hosts(tmp_path):
    # torchrun's store listens on every interface, so the two agents get a network with nothing but loopback.
    isolate = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    try:
        subprocess.run([*isolate, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("needs iproute2 and the right to make a network namespace")
    agent = '"$0" -m torch.distributed.run --nnodes 2 --master-addr 127.0.0.1 --node-rank'
    both = f'{agent} 1 "$1" & {agent} 0 "$1" && wait $!'
    command = [*isolate, "sh", "-c", both, sys.executable, write_script(tmp_path, TRAINS)]
    result = subprocess.run(command, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    for rank in range(2):
        losses = json.loads((tmp_path / f"losses{rank}").read_text())
        assert losses == pytest.approx([*losses_of_one_process()], abs=1e-9)


@pytest.mark.parametrize(
    ("imports", "is_noticed"),
    [
        ("from trl import SFTTrainer", True),
        ("import transformers; transformers.Trainer", True),
        ("from transformers import Trainer; import oddfleet.hf", False),
        ("from transformers import TrainerCallback", False),
    ],
)
def test_a_plain_trainer_gets_a_notice_that_it_is_only_ddp(oddfleet, tmp_path, imports, is_noticed):
    script = write_script(tmp_path, f"def unused(): {imports}")
    status, _, err = oddfleet("run", "--devices", "cpu,cpu", script)
    assert (status, err.count("only DDP")) == (0, is_noticed)
