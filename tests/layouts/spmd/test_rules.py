"""Every way of every rule against the unsplit operator: forward and backward, in float64, with an empty shard."""

import functools

import pytest

from oddfleet.comm.connect import connect
from oddfleet.layouts.spmd.cost import partial_sharding, split_sharding, whole_sharding
from oddfleet.layouts.spmd.problem import AXES, FULL, Units
from oddfleet.layouts.spmd.rules.shapes import rule_of
from oddfleet.layouts.spmd.rules.table import RULES, Linear
from tests.layouts.spmd.cases import CASES
from tests.layouts.spmd.running import Subject, prices_for
from tests.ranks import attempt, on_ranks, succeeded

SHARES = [(3, 1, 0), (0, 1, 3)]


def shardings_of(call):
    """Each link in its finest units, and as two runs where it allows that."""
    shardings = []
    for found in rule.shardings(call) if (rule := rule_of(call)) else ():
        if isinstance(found, Linear):
            shardings.append(partial_sharding(call, found))
            continue
        shardings.append(split_sharding(call, found, 1, Units("weights", found.size)))
        if found.size >= 4 and found.size % 2 == 0 and not found.one_run:
            shardings.append(split_sharding(call, found, 2, Units("weights", found.size // 2)))
    return shardings


def check_case(group, name):
    """Its calls go through their ways side by side. Returns the operators that were split."""
    function, *shapes = CASES[name]
    subject = Subject(function, shapes)
    own = {call: shardings_of(call) for call in subject.calls.weighty if call.node.module == "function"}
    own = {call: shardings for call, shardings in own.items() if shardings}
    for turn in range(max(map(len, own.values()))):
        shardings = {
            call: own[call][turn % len(own[call])] if call in own else whole_sharding(call)
            for call in subject.calls.calls
        }
        homes = {
            sharding.link.factored.tensor.parameter: FULL
            for sharding in shardings.values()
            if sharding.link and sharding.link.factored
        }
        prices = prices_for(dict.fromkeys(AXES, SHARES[turn % 2]), ("exact", "padded")[turn // 2 % 2])
        subject.check(group, shardings, homes, prices, "\n".join(f"{call.name}: {shardings[call]}" for call in own))
    return {call.name for call in own}, {call.name for call in subject.calls.weighty if call.node.module == "function"}


def check_all():
    def one(name):
        with group.call(name):
            return check_case(group, name)

    with connect() as group:
        return {name: attempt(one, name) for name in CASES}


@functools.cache
def results():
    return on_ranks(3, check_all)


@pytest.mark.parametrize("name", CASES)
def test_split_calls_give_what_the_whole_one_gives(name):
    for result in results():
        split, called = succeeded(result[name])
        assert split == called


def test_the_cases_meet_every_rule():
    met = {RULES.get(operator) for name in CASES for operator in succeeded(results()[0][name])[0]}
    assert {name for name, rule in RULES.items() if rule not in met} == set()
