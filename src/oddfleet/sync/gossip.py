"""Gossip: each rank steps its own model, and mixes it with its neighbours'. It waits for no one else."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from oddfleet.comm.coroutines import Neighbours
from oddfleet.comm.group import Group
from oddfleet.comm.packing import pack, unpack
from oddfleet.config.local_syncs import Choco, Gossip, Moniqua, PowerGossip, make_gossip_graph
from oddfleet.data.modes import derive_seed
from oddfleet.sync.reducers.base import (
    Codec,
    as_matrix,
    compressible,
    factors_are_smaller,
    orthonormal,
    revived,
    round_randomly,
)
from oddfleet.sync.reducers.registry import make_reducer
from oddfleet.sync.streaming import Flight, StreamingSync

# What a gossip method is, and the plain one: xᵢ ← xᵢ + γ Σⱼ wᵢⱼ (xⱼ − xᵢ). D-PSGD, Lian et al. 2017.


@dataclass(frozen=True)
class GossipRound:
    neighbours: Neighbours
    state: dict[str, Any]
    """The method's own, kept in checkpoints. Replace its entries and don't edit them, since a round may be dropped."""
    seed: int
    """The same on all ranks."""

    def own_generator(self, device: torch.device) -> torch.Generator:
        return torch.Generator(device).manual_seed(derive_seed(self.seed, self.neighbours.rank))


class Mixer:
    """Every method moves the two ends of an edge by opposite amounts, and so keeps the mean of the models."""

    def __init__(self, options: Gossip) -> None:
        self.gamma = options.gamma

    def compresses(self, rows: int, columns: int) -> bool:
        """Whether a matrix of this shape goes through `mix`. Others, and all vectors, are mixed whole."""
        return False

    async def mix(self, matrices: dict[str, Tensor], this: GossipRound) -> None:
        """In place."""
        raise NotImplementedError

    def pull(self, tensor: Tensor, differences: Mapping[int, Tensor], neighbours: Neighbours) -> None:
        """Move toward each neighbour, by the edge's part of the difference."""
        for peer, difference in differences.items():
            tensor.add_(difference, alpha=self.gamma * neighbours.weights[peer])


class CodecMixer(Mixer):
    def __init__(self, options: Choco) -> None:
        super().__init__(options)
        codec = make_reducer(options.compressor)
        assert isinstance(codec, Codec)
        self._codec = codec

    def compresses(self, rows: int, columns: int) -> bool:
        return self._codec.compresses(rows, columns)

    async def share(self, matrices: Sequence[Tensor], this: GossipRound) -> Iterator[tuple[Tensor, dict[int, Tensor]]]:
        """For each matrix: what arrives of it, and by how much what arrives of each neighbour's differs from that."""
        message = self._codec.encode_all(matrices, this.own_generator(matrices[0].device))
        theirs = await this.neighbours.share(message)

        def decoded(index: int) -> tuple[Tensor, dict[int, Tensor]]:
            sent = self._codec.decode_one(message, matrices, index)
            return sent, {peer: self._codec.decode_one(each, matrices, index) - sent for peer, each in theirs.items()}

        return map(decoded, range(len(matrices)))


class ChocoMixer(CodecMixer):
    """CHOCO: x̂ᵢ += compress(xᵢ − x̂ᵢ), which neighbours follow, and xᵢ += γ Σⱼ wᵢⱼ (x̂ⱼ − x̂ᵢ). Koloskova et al. 2019.

    A rank keeps its own public copy x̂ and that sum, not each neighbour's copy. They start from one exact exchange.
    """

    async def mix(self, matrices: dict[str, Tensor], this: GossipRound) -> None:
        if fresh := {name: x for name, x in matrices.items() if name not in this.state}:
            theirs = await this.neighbours.share(list(fresh.values()))
            for index, (name, x) in enumerate(fresh.items()):
                this.state[name] = {"public": x.clone(), "pull": torch.zeros_like(x)}
                self.pull(this.state[name]["pull"], {p: each[index] - x for p, each in theirs.items()}, this.neighbours)
        news = await self.share([x - this.state[name]["public"] for name, x in matrices.items()], this)
        for (name, x), (sent, differences) in zip(matrices.items(), news, strict=True):
            pull = this.state[name]["pull"].clone()
            self.pull(pull, differences, this.neighbours)
            this.state[name] = {"public": this.state[name]["public"] + sent, "pull": pull}
            x += pull


class DeepSqueezeMixer(CodecMixer):
    """DeepSqueeze: cᵢ = compress(xᵢ + eᵢ), eᵢ = xᵢ + eᵢ − cᵢ, and xᵢ += γ Σⱼ wᵢⱼ (cⱼ − cᵢ). Tang et al. 2019."""

    async def mix(self, matrices: dict[str, Tensor], this: GossipRound) -> None:
        inputs = {name: x + this.state.get(name, 0) for name, x in matrices.items()}
        for name, (sent, differences) in zip(inputs, await self.share(list(inputs.values()), this), strict=True):
            this.state[name] = inputs[name] - sent
            self.pull(matrices[name], differences, this.neighbours)


class MoniquaMixer(Mixer):
    """Moniqua: neighbours differ by less than θ, so x modulo a little over 2θ tells them enough. Lu and De Sa 2020.

    Weights are rounded at random to a grid, and sent modulo 2ᵇ of its steps. The difference of two such codes, taken
    the short way round, is that of the rounded weights.
    """

    def __init__(self, options: Moniqua) -> None:
        super().__init__(options)
        self._bits = options.bits
        self._half = 2 ** (options.bits - 1)
        self._unit = options.bound / (self._half - 1)  # Rounding adds up to one step to a difference.

    def compresses(self, rows: int, columns: int) -> bool:
        return True

    async def mix(self, matrices: dict[str, Tensor], this: GossipRound) -> None:
        xs = list(matrices.values())
        generator = this.own_generator(xs[0].device)
        codes = [round_randomly(x / self._unit, generator).remainder_(2 * self._half).int() for x in xs]
        theirs = await this.neighbours.share([pack(each, self._bits) for each in codes])
        for index, x in enumerate(xs):
            differences = {}
            for peer, message in theirs.items():
                steps = unpack(message[index], self._bits, x.numel()).view_as(x).int() - codes[index]
                steps = (steps + self._half) % (2 * self._half) - self._half
                # Half way round has no direction, and both ends would take the same one.
                differences[peer] = steps.masked_fill_(steps == -self._half, 0).to(x.dtype) * self._unit
            self.pull(x, differences, this.neighbours)


class PowerMixer(Mixer):
    """PowerGossip: each edge runs a power iteration on the difference D of its two models. Vogels et al. 2020.

    By turns, the ends orthonormalise q and exchange X q, which gives p = D q; or they orthonormalise p and exchange
    Xᵀ p, which gives q = Dᵀ p. Then they move toward each other by γ w p qᵀ.
    """

    def __init__(self, options: PowerGossip) -> None:
        super().__init__(options)
        self._rank = options.rank
        self._iterations = options.iterations

    def compresses(self, rows: int, columns: int) -> bool:
        return factors_are_smaller(rows, columns, self._rank)

    async def mix(self, matrices: dict[str, Tensor], this: GossipRound) -> None:
        me = this.neighbours.rank
        peers = this.neighbours.weights
        generators = {
            peer: torch.Generator().manual_seed(derive_seed(this.seed, *sorted((me, peer)))) for peer in peers
        }
        states = [dict(this.state.get(name, {"odd": False, "factors": {}})) for name in matrices]
        this.state.update(zip(matrices, states, strict=True))
        for _ in range(self._iterations):
            xs = [x.T if state["odd"] else x for x, state in zip(matrices.values(), states, strict=True)]
            bases = {
                peer: self._bases(xs, [s["factors"].get(peer) for s in states], generators[peer]) for peer in peers
            }
            mine = {peer: [x @ basis for x, basis in zip(xs, bases[peer], strict=True)] for peer in peers}
            theirs = await this.neighbours.swap(mine)
            for index, state in enumerate(states):
                # The higher rank's minus the lower's, so that both ends hold the same factor.
                state["factors"] = {p: (theirs[p][index] - mine[p][index]) * (1 if p > me else -1) for p in peers}
                state["odd"] = not state["odd"]
        for index, x in enumerate(xs):
            differences = {peer: (theirs[peer][index] - mine[peer][index]) @ bases[peer][index].T for peer in peers}
            self.pull(x, differences, this.neighbours)

    def _bases(self, xs: list[Tensor], factors: list[Tensor | None], generator: torch.Generator) -> list[Tensor]:
        return orthonormal([revived(f, x.shape[1], self._rank, generator, x) for x, f in zip(xs, factors, strict=True)])


_CHECK_STEPS = 4
_MIXERS: dict[str, Callable[[Any], Mixer]] = {
    "choco": ChocoMixer,
    "deepsqueeze": DeepSqueezeMixer,
    "gossip": Mixer,
    "moniqua": MoniquaMixer,
    "powergossip": PowerMixer,
}


class GossipSync(StreamingSync):
    """The sync behind all gossip methods. The whole model is one fragment, which leaves after each step."""

    def __init__(self, options: Gossip, group: Group) -> None:
        graph = make_gossip_graph(options.topology, group.size)
        # A neighbour that is on time is at most 1 + delay steps behind, so all have posted after so many a hop.
        check_delay = graph.diameter() * (1 + options.delay)
        check_every = max(_CHECK_STEPS, graph.diameter())
        super().__init__(
            group, delay=options.delay, patience=options.patience or 0, check_every=check_every, check_delay=check_delay
        )
        self._neighbours = Neighbours(group, graph)
        self._mixer = _MIXERS[options.name](options)
        self._mixer_state: dict[str, Any] = {}
        self._staged: dict[str, Any] = {}

    def gradient_weight(self, share: float) -> float:
        """So that the mean of the models moves along the whole batch's gradient."""
        return share * self.group.size

    def parameter_weight(self, share: float) -> float:
        """Mixing keeps the plain mean."""
        return 1 / self.group.size

    def leaving(self, count: float) -> Iterable[int]:
        return [0] if self._neighbours.weights else []

    async def exchange(self, number: int, flight: Flight) -> dict[str, Tensor]:
        """The mixed weights. What goes whole travels beside what is compressed, in its own dtype."""
        neighbours = self._neighbours
        dtypes = {shard.name: shard.tensor.dtype for shard in self.shards}
        matrices = {
            name: as_matrix(x).clone()
            for name, x in flight.left_at.items()
            if compressible(x) and self._mixer.compresses(len(x), x[0].numel())
        }
        whole = {name: x.clone() for name, x in flight.left_at.items() if name not in matrices}
        arriving = neighbours.share([x.to(dtypes[name]) for name, x in whole.items()]) if whole else None
        self._staged = dict(self._mixer_state)
        if matrices:
            await self._mixer.mix(matrices, GossipRound(neighbours, self._staged, derive_seed(self.seed, flight.due)))
        theirs = await arriving if arriving else {}
        for index, x in enumerate(whole.values()):
            self._mixer.pull(x, {peer: message[index] - x for peer, message in theirs.items()}, neighbours)
        return matrices | whole

    def commit(self) -> dict[str, float]:
        self._mixer_state = self._staged
        return {}

    def method_state(self) -> dict[str, Any]:
        return super().method_state() | {"mixer": self._mixer_state}

    def load_method_state(self, state: Mapping[str, Any]) -> None:
        super().load_method_state(state)
        self._mixer_state = state.get("mixer", {})
