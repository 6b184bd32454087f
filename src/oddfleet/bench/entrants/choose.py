"""From a contender to its entrant."""

from oddfleet.bench.contenders import DDP, FSDP2, Contender, Ours, Pipelining
from oddfleet.bench.entrants.arena import Arena, Entrant
from oddfleet.bench.entrants.ddp import alone, ddp
from oddfleet.bench.entrants.fsdp import fsdp2
from oddfleet.bench.entrants.ours import OurEntrant
from oddfleet.bench.entrants.pipeline import Pipeline


def enter(arena: Arena, contender: Contender) -> Entrant:
    match contender:
        case Ours():
            return OurEntrant(arena, contender)
        case DDP():
            return ddp(arena, contender)
        case FSDP2():
            return fsdp2(arena, contender)
        case Pipelining():
            return Pipeline(arena, contender)
        case _:
            return alone(arena)
