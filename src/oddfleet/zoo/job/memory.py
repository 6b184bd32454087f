"""The most memory that this rank has held."""

import resource
import sys

import torch


def peak_bytes(device: torch.device) -> int:
    """On a GPU, of its tensors. On the CPU, the resident memory of the whole process, libraries included."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
