import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st

import oddfleet
from oddfleet.config.local_syncs import make_gossip_graph


@st.composite
def topologies(draw):
    ranks = draw(st.integers(2, 9))
    tree = [(draw(st.integers(0, rank - 1)), rank) for rank in range(1, ranks)]
    more = draw(st.lists(st.permutations(range(ranks)).map(lambda order: order[:2]), max_size=5))
    edges = "/".join(f"{a}-{b}" for a, b in [*tree, *more])
    return make_gossip_graph(draw(st.sampled_from([edges, "ring", "complete"])), ranks)


@given(topologies())
def test_mixing_keeps_the_mean_and_shrinks_all_else(topology):
    ranks = range(topology.ranks)
    mixing = numpy.array([[topology.weights(a).get(b, 0.0) for b in ranks] for a in ranks])
    mixing += numpy.diag(1 - mixing.sum(1))
    assert (mixing == mixing.T).all()
    assert (mixing.diagonal() > 0).all()
    assert numpy.sort(abs(numpy.linalg.eigvalsh(mixing)))[-2] < 1 - 1e-6
    reached = [(numpy.linalg.matrix_power(mixing, steps) > 0).all() for steps in ranks]
    assert reached.index(True) == topology.diameter()


@given(st.integers(2, 5), st.integers(2, 5))
def test_on_a_torus_neighbours_are_one_step_along_a_side(height, width):
    topology = make_gossip_graph(f"{height}x{width}", height * width)
    for rank in range(height * width):
        row, column = divmod(rank, width)
        steps = {(row + y) % height * width + (column + x) % width for y, x in [(0, 1), (0, -1), (1, 0), (-1, 0)]}
        assert topology.neighbours(rank) == sorted(steps)


def test_named_graphs_have_their_shapes():
    assert make_gossip_graph("torus", 12) == make_gossip_graph("3x4", 12)
    assert make_gossip_graph("ring", 4) == make_gossip_graph("0-1/2-1/2-3/3-0", 4)
    assert len(make_gossip_graph("complete", 5).edges) == 10
    assert make_gossip_graph("ring", 1).edges == ()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0-1/2-3/3-4", "disconnected: no path leads from rank 0 to rank 2"),
        ("torus", "torus of 1x5 doesn't fit 5 ranks"),
        ("2x3", "torus of 2x3 doesn't fit 5 ranks"),
        ("0-5", "'0-5' in the option topology"),
        ("1-1", "no pair"),
        ("star", "Unknown topology 'star'"),
        ("", "Unknown topology"),
    ],
)
def test_mistakes_are_named(text, message):
    with pytest.raises(oddfleet.Error, match=message):
        make_gossip_graph(text, 5)
