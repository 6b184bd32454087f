"""Which differences between the ranks' software are errors.

oddfleet's messages may change with any version. Torch's collectives, operators and optimizers may change with a minor
one. Its patch releases, and its builds for CPU, CUDA and other systems, work together.
"""

import os
from collections.abc import Sequence
from typing import NamedTuple

import torch

from oddfleet.spec import version

_MIXED = "ODDFLEET_MIXED_TORCH"


class Versions(NamedTuple):
    oddfleet: str
    torch: str
    may_mix_torch: bool = False


def own_versions() -> Versions:
    return Versions(version.__version__, str(torch.__version__), os.environ.get(_MIXED) == "1")


def mismatch(versions: Sequence[Versions], names: Sequence[str]) -> str | None:
    """What is wrong and what to do, if anything is."""
    main = versions[0]
    for name, other in zip(names, versions, strict=True):
        if other.oddfleet != main.oddfleet:
            return (
                f"Rank {name} has oddfleet {other.oddfleet}, and rank {names[0]} has {main.oddfleet}. Install the same "
                "version on every machine."
            )
        if other.torch.split(".")[:2] != main.torch.split(".")[:2] and not any(v.may_mix_torch for v in versions):
            return (
                f"Rank {name} has torch {other.torch}, and rank {names[0]} has {main.torch}. Install the same minor "
                f"version on every machine; CPU and CUDA builds may mix. To try as they are, set {_MIXED}=1."
            )
    return None
