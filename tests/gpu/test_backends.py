"""Which ranks use NCCL, and how its communicators begin and end."""

import contextlib
import os
import sys
import threading
import types

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import oddfleet
from oddfleet.comm import connect as connecting
from oddfleet.comm import process_group
from oddfleet.comm.collectives import start_sum
from oddfleet.comm.connect import connect
from oddfleet.comm.transfer import Channel, Channels
from oddfleet.config.errors import OutOfMemory, Replan
from oddfleet.config.fleet import Member, backend_of, nccl_islands
from oddfleet.profiler.profiler import probe_fleet
from tests import inside, toy
from tests.hostcuda import collectives, runtime
from tests.ranks import assert_refused, distributed, needs_the_stand_in, outcomes, rank

TWO, THREE = ["cuda:0", "cuda:1"], "cuda:0,cuda:1,cpu"


def assert_trains_exactly(**options):
    with toy.trainer(**options) as trainer:
        toy.assert_close(
            [trainer.step(toy.batch(step)).loss for step in range(3)], toy.plain(toy.model(), map(toy.batch, range(3)))
        )


def sums_over_nccl():
    return [size for size, name in collectives.LAUNCHED if name == "allreduce"]


@given(st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from(["", "NCCL 1", "NCCL 2"])), min_size=1, max_size=7))
def test_an_island_has_one_version_and_no_gpu_twice(kinds):
    members = [Member("host", "cuda:0", gpu_id=gpu, nccl=library) for gpu, library in kinds]
    islands = nccl_islands(members)
    assert sorted(rank for island in islands for rank in island) == list(range(len(members)))
    for island in (island for island in islands if len(island) > 1):
        assert len({members[rank].gpu_id for rank in island}) == len(island)
        assert len({members[rank].nccl for rank in island}) == 1
        assert backend_of([members[rank] for rank in island]) == "nccl"


@needs_the_stand_in
@distributed(THREE)
def test_gpus_use_nccl_with_each_other_beside_a_cpu_at_work_or_idle():
    for options in ({"shares": (2, 1, 1)}, {"layout": "data:ranks=0/1", "shares": (2, 1, 0)}):
        collectives.LAUNCHED.clear()
        assert_trains_exactly(**options)
        assert sums_over_nccl() == [2] * 3 * (rank() < 2)
        assert not collectives.OPEN


@needs_the_stand_in
@distributed("cuda:0,cuda:1", HOSTCUDA_NCCL="2.28.9,2.27.5")
def test_ranks_with_two_versions_of_nccl_use_gloo_and_say_so():
    with pytest.warns(match=r"over Gloo.*NCCL 2\.28\.9.*NCCL 2\.27\.5") if rank() == 0 else contextlib.nullcontext():
        assert_trains_exactly(shares=(1, 2))
    assert not collectives.LAUNCHED


@needs_the_stand_in
@distributed("cuda:0,cuda:1", TORCH_NCCL_ASYNC_ERROR_HANDLING="1")
def test_under_torchruns_settings_an_error_ends_no_process_and_the_trainer_goes_on():
    def loss(model, batch):
        if rank() == 1 and len(batch[0]) <= 2 and failing:
            raise ValueError("too few")
        return toy.loss(model, batch)

    with toy.trainer(loss=loss, shares=(1, 1)) as trainer:
        failing = False
        trainer.step(toy.batch(0))
        failing = True
        with pytest.raises(ValueError if rank() else oddfleet.Error, match="too few"):
            trainer.step(toy.batch(1, rows=2))
        failing = False
        toy.assert_close(trainer.step(toy.batch(2)).loss, toy.plain(toy.model(), [toy.batch(0), toy.batch(2)])[1])
        assert len(collectives.OPEN) == 1
    assert os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "1"


def open_with_one_stuck():
    toy.trainer().close()  # So that the short timeout isn't also that of reaching the store.
    if rank() == 1:
        dist.ProcessGroupNCCL.eager_connect_single_device = lambda *_: threading.Event().wait()
    toy.trainer(timeout=3)


@needs_the_stand_in
def test_a_communicator_that_never_connects_is_an_error_with_a_way_out():
    assert_refused(outcomes(2, open_with_one_stuck, devices=TWO), "NCCL could not connect", "--backend gloo")


@needs_the_stand_in
@distributed("cuda:0,cuda:1,cuda:2")
def test_a_probe_times_the_way_through_the_hosts_and_leaves_no_communicator_open():
    with connect() as group, group.call("a test"):
        for _ in range(2):
            with group.briefly_among([0, 1] if rank() < 2 else [2]) as pair:
                assert len(collectives.OPEN) == pair.size
        assert all(link.staged_bytes_per_second for link in probe_fleet(group).links)
        assert len(collectives.OPEN) == 1


@needs_the_stand_in
@distributed("cuda:0,cuda:1,cuda:2,cuda:3")
def test_a_gpu_has_one_communicator_for_each_set_of_ranks_and_the_budget_leaves_room_for_them():
    with toy.trainer(layout="sharded:replicas=2", shares=(1, 1, 1, 1)) as trainer:
        trainer.step(toy.batch())
        assert len(collectives.OPEN) == 3
        assert max(inside.state(trainer).budgets) <= 8e9 - 2 * process_group.COMMUNICATOR_BYTES
    with toy.trainer(sync="gossip", shares=(1, 1, 1, 1)) as trainer:
        trainer.step(toy.batch())
        assert len(collectives.OPEN) == 1


class Forked(nn.Module):
    """Rows choose a head, so a gradient comes early on one rank and never on another."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.heads = toy.model(), nn.ModuleList(nn.Linear(2, 3000).double() for _ in range(2))

    def forward(self, x, heads):
        hidden = oddfleet.all_rows(self.body(x).repeat(1, 3000))[:, :2]  # Too large to ride with its header.
        return sum(self.heads[head](hidden).square().mean() for head in heads.unique().tolist())


@distributed("cuda:0,cuda:1", HOSTCUDA_PATIENCE="20")
def test_ranks_whose_buckets_fill_at_other_moments_keep_one_order():
    heads = torch.tensor([0] * 6 + [1] * 6)
    for layout, sync in (("data", "exact:bucket_mb=0.00001"), ("data", "powersgd"), ("sharded", "exact")):
        with toy.trainer(Forked(), lambda m, b: m(*b), layout=layout, sync=sync, shares=(1, 1)) as trainer:
            assert not any(trainer.step((toy.batch(step)[0], heads)).skipped for step in range(3))


@needs_the_stand_in
@distributed("cuda:0,cuda:1")
def test_a_pipeline_sends_without_waiting_for_its_gpu():
    with connect() as group, group.call("a test"):
        channels, channel, kinds = Channels(group), Channel("test", 0, 1), [((3,), torch.float32)] * 2
        channels.begin([channel])
        ones, syncs = torch.ones(3, device="cuda"), runtime.host_syncs()
        if rank() == 0:
            channels.send(channel, kinds, [ones, None])
            assert runtime.host_syncs() == syncs
            channels.finish()
        else:
            got = channels.receive(channel, kinds).wait()
            assert (got[0].device, got[0].tolist(), got[1]) == (group.device, [1, 1, 1], None)
        group.exchange("the end")


@distributed("cuda:0,cuda:1")
def test_the_time_in_which_a_gpu_works_off_its_queue_is_no_wait():
    with connect() as group, group.call("a test"):
        watch = group.stopwatch().start()
        torch.cuda._sleep(400_000_000)  # A fifth of a second, or more. The host goes on.
        group.wait(start_sum(group, torch.ones(3, device="cuda")))
        assert watch.read() > 0.1


def test_waiting_for_nccl_sleeps(monkeypatch):
    pauses = []
    monkeypatch.setattr(
        process_group, "time", types.SimpleNamespace(sleep=pauses.append, monotonic=lambda: sum(pauses))
    )
    assert process_group.Launched(types.SimpleNamespace(is_completed=lambda: sum(pauses) > 1, wait=lambda: True)).wait()
    assert len(pauses) < 1000
    assert sum(pauses) < 1.05


def connect_from_a_mac():
    if rank() == 1:
        connecting.sys = types.SimpleNamespace(platform="darwin")
    connect()


@pytest.mark.skipif(sys.platform != "linux", reason="the other rank must run Linux")
def test_macos_beside_linux_is_refused_for_what_it_is():
    results = outcomes(2, connect_from_a_mac)
    assert_refused(results, "runs macOS", "runs Linux", "WSL")
    assert "firewall" not in results[0].message


def retry_on_a_mac(with_a_transfer):
    process_group._CAN_CANCEL, attempts = False, []
    with connect() as group, group.call("a test"):

        def attempt():
            attempts.append(None)
            if rank() == 0 and len(attempts) == 1:
                if with_a_transfer:
                    start_sum(group, torch.ones(3))
                raise Replan(OutOfMemory("training"))
            return group.exchange("the end", len(attempts))

        return group.retrying(attempt)


def test_where_gloo_cannot_cancel_a_transfer_a_retry_says_so():
    assert outcomes(2, retry_on_a_mac, False) == [[2, 2]] * 2
    assert_refused(outcomes(2, retry_on_a_mac, True), "can't cancel", "microbatch_size")
