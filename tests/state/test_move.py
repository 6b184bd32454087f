import itertools
import random

import torch

from oddfleet.comm.connect import connect
from oddfleet.state.shard import Shard, by_name, inside, move, survey_shards, whole_box
from tests.ranks import distributed


def random_places(draw, shape, ranks):
    edges = [sorted({0, size, *draw.choices(range(size), k=draw.randrange(3))}) for size in shape]
    boxes = itertools.product(*map(itertools.pairwise, edges))
    return {box: tuple(sorted(draw.sample(range(ranks), draw.randint(1, ranks)))) for box in boxes}


@distributed(3)
def test_a_tensor_moves_between_any_two_ways_of_cutting_it():
    draw = random.Random(0)
    with connect() as group, group.call("a test"):
        for _ in range(40):
            shape = [draw.randint(1, 6) for _ in range(draw.randrange(3))]
            whole, everything = torch.randn(shape), whole_box(shape)
            sources, targets = random_places(draw, shape, 3), random_places(draw, shape, 3)
            shards = [
                Shard("weight", tuple(shape), box, ranks, inside(whole, everything, box).clone())
                for box, ranks in sources.items()
                if group.rank in ranks
            ]
            moved = move(group, survey_shards(group, shards)["weight"], by_name(shards).get("weight", {}), targets)
            assert moved.keys() == {box for box, ranks in targets.items() if group.rank in ranks}
            assert all(torch.equal(tensor, inside(whole, everything, box)) for box, tensor in moved.items())
