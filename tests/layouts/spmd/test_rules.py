"""Every way of every rule against the unsplit operator: forward and backward, in float64, with an empty shard."""

import functools

import pytest

from oddfleet.comm.connect import connect
from oddfleet.layouts.spmd.rules.elementwise import rule_of
from oddfleet.layouts.spmd.rules.table import RULES, Linear
from oddfleet.layouts.spmd.search.placement import AXES, FULL, Units
from oddfleet.layouts.spmd.ways import partial_way, split_way, whole_way
from tests.layouts.spmd.cases import CASES
from tests.layouts.spmd.running import Subject, prices_for
from tests.ranks import attempt, on_ranks, succeeded

SHARES = [(3, 1, 0), (0, 1, 3)]


def ways_of(call):
    """Each link in its finest units, and as two runs where it allows that."""
    ways = []
    for found in rule.ways(call) if (rule := rule_of(call)) else ():
        if isinstance(found, Linear):
            ways.append(partial_way(call, found))
            continue
        ways.append(split_way(call, found, 1, Units("weights", found.size)))
        if found.size >= 4 and found.size % 2 == 0 and not found.one_run:
            ways.append(split_way(call, found, 2, Units("weights", found.size // 2)))
    return ways


def check_case(group, name):
    """Its calls go through their ways side by side. Returns the operators that were split."""
    function, *shapes = CASES[name]
    subject = Subject(function, shapes)
    own = {call: ways_of(call) for call in subject.calls.weighty if call.node.module == "function"}
    own = {call: ways for call, ways in own.items() if ways}
    for turn in range(max(map(len, own.values()))):
        ways = {
            call: own[call][turn % len(own[call])] if call in own else whole_way(call) for call in subject.calls.calls
        }
        homes = {way.link.factored.tensor.parameter: FULL for way in ways.values() if way.link and way.link.factored}
        prices = prices_for(dict.fromkeys(AXES, SHARES[turn % 2]), ("exact", "padded")[turn // 2 % 2])
        subject.check(group, ways, homes, prices, "\n".join(f"{call.name}: {ways[call]}" for call in own))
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
