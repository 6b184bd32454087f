"""Sums by sites: on a bare group, and under trainers."""

import os
import random
import time
from unittest import mock

import pytest
import torch

import oddfleet
from oddfleet.comm import connect as finding
from oddfleet.comm.collectives import start_sum
from oddfleet.comm.connect import connect, find_sites
from oddfleet.comm.group import BACKGROUND
from oddfleet.config.errors import OutOfMemory, Replan
from tests import toy
from tests.ranks import Failure, attempt, on_ranks, rank, succeeded
from tests.sync import runs

NAMES = ["aabb", "abba", "abbb", "abcc", "abcd"]
KINDS = [(torch.float64, 40_000), (torch.float32, 0), (torch.int8, 7), (torch.bfloat16, 33), (torch.complex64, 5)]


def named(names):
    return mock.patch.dict(os.environ, ODDFLEET_SITE=names[rank()].strip())


def term(of_rank, dtype, size):
    return torch.randint(-20, 20, (size,), generator=torch.Generator().manual_seed(of_rank)).to(dtype)


def sums_are_right_however_ranks_dawdle():
    for names in NAMES:
        with named(names), connect(20) as group, group.call("a test"):
            find_sites(group, 0, repeatable=True)
            group.sum_by_sites(BACKGROUND)
            dice, tensors, works = random.Random(rank()), [term(rank(), *kind) for kind in KINDS * 2], []
            tensors.append(torch.randn(1000, generator=torch.Generator().manual_seed(rank())))
            for tensor in tensors:
                works.append(start_sum(group, tensor))
                time.sleep(dice.choice([0, 0, 0.004]))
            for work in dice.sample(works, len(works)):
                group.wait(work)
            for tensor, kind in zip(tensors, KINDS * 2, strict=False):
                assert torch.equal(tensor, sum(term(each, *kind) for each in range(4))), (names, kind)
            assert group.exchange("the bits", tensors[-1].tolist()) == [tensors[-1].tolist()] * 4


def a_retry_drops_the_sums_under_way():
    with named("aabb"), connect(20) as group, group.call("a test"):
        find_sites(group, 0, repeatable=True)
        group.sum_by_sites(BACKGROUND)
        attempts = []

        def once():
            attempts.append(tensors := [torch.ones(size + len(attempts)) for size in (5, 9)])
            first = start_sum(group, tensors[0])
            if rank() == 3 and len(attempts) == 1:
                raise Replan(OutOfMemory("training"))
            for work in (first, start_sum(group, tensors[1])):
                group.wait(work)

        group.retrying(once)
        assert [tensor.tolist() for tensor in attempts[1]] == [[4] * 6, [4] * 10]


def trained(names, sync, optimizer=toy.sgd, **options):
    net = runs.model()
    options = {"layout": "data", "shares": (3, 0, 2, 1), "timeout": 20} | options
    with named(names), oddfleet.Trainer(net, optimizer(net), toy.loss, sync=sync, **options) as trainer:
        for step in range(4):
            trainer.step(toy.batch(step))
        # Of the whole run: which step counts a round of a travelling fragment depends on when the one before it ends.
        return trainer.state_dict(), trainer.evaluate([toy.batch()]).diagnostics["total_bytes_sent"]


def exact_training_matches_one_process_and_repeats_itself():
    for optimizer, options in [(toy.sgd, {}), (runs.adam, {"layout": "sharded:replicas=4", "shares": (1, 1, 1, 1)})]:
        toy.plain(net := runs.model(), map(toy.batch, range(4)), optimizer=optimizer)
        state, _ = trained("abab", "exact:bucket_mb=0.0005", optimizer, **options)
        toy.assert_close(state, net.state_dict() if rank() == 0 else {})
    runs.assert_equal(*(trained("abbb", "exact")[0] for _ in range(2)))


def lossy_syncs_get_what_they_get_without_sites():
    for sync in ("powersgd:rank=2", "diloco:every=2,fragments=2,delay=1,reducer=powersgd,rank=2"):
        (flat, flat_bytes), (relayed, relayed_bytes) = (trained(names, sync) for names in ("    ", "aabb"))
        toy.assert_close(relayed, flat)
        assert (relayed_bytes > flat_bytes) == (rank() in (0, 2)), sync


def hosts_are_timed_unless_the_run_must_repeat():
    def found(addresses, repeatable, delay):
        time_link = finding._time_link

        def as_if(group, peer, probe_bytes):
            time_link(group, peer, probe_bytes)
            timed.append(peer)
            latency = delay if (peer == 3) != (rank() == 3) else 1e-4
            return latency, 4 * latency

        timed = []
        with connect(20) as group, group.call("a test"), mock.patch.object(finding, "_time_link", as_if):
            group.members = tuple(m._replace(address=a) for m, a in zip(group.members, addresses, strict=True))
            find_sites(group, 600_000, repeatable=repeatable)
            return group.sites, group.far, group.exchange("the links timed", len(timed))

    assert found("1111", False, 0.05) == (((0, 1, 2, 3),), False, [0, 0, 0, 0])
    assert found("1123", True, 0.05) == (((0, 1), (2,), (3,)), False, [0, 0, 0, 0])
    assert found("1123", False, 0.05) == (((0, 1, 2), (3,)), True, [2, 0, 2, 2])
    assert found("1234", False, 1e-4) == (((0, 1, 2, 3),), False, [3, 3, 3, 3])


def a_site_named_on_some_ranks_only_is_refused():
    failure = attempt(trained, "aa b", "exact")
    assert isinstance(failure, Failure)
    assert failure.ours
    assert "ODDFLEET_SITE is set on rank 3" in failure.message


CASES = [
    sums_are_right_however_ranks_dawdle,
    a_retry_drops_the_sums_under_way,
    exact_training_matches_one_process_and_repeats_itself,
    lossy_syncs_get_what_they_get_without_sites,
    hosts_are_timed_unless_the_run_must_repeat,
    a_site_named_on_some_ranks_only_is_refused,
]


def all_cases():
    return {case.__name__: attempt(case) for case in CASES}


@pytest.fixture(scope="module")
def outcomes():
    return on_ranks(4, all_cases)


@pytest.mark.parametrize("case", [case.__name__ for case in CASES])
def test_on_four_ranks(outcomes, case):
    for by_case in outcomes:
        succeeded(by_case[case])
