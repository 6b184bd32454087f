"""Rows for masked language models (Devlin et al. 2019).

15% of the tokens are to be predicted. Of those, 80% are masked, 10% replaced at random and 10% left as they are.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from oddfleet.zoo.tasks.windows import IGNORED, Row, Windows


@dataclass(frozen=True)
class Masked:
    windows: Windows
    vocabulary: int
    first_id: int
    mask_id: int
    last_id: int
    is_fixed: bool
    """Held-out rows are masked alike every time, so that their losses can be compared."""

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, index: int) -> Row:
        ids, _ = self.windows[index]
        generator = torch.Generator().manual_seed(index) if self.is_fixed else None
        chosen = torch.randperm(len(ids), generator=generator) < max(round(0.15 * len(ids)), 1)
        fate = torch.rand(len(ids), generator=generator)
        others = torch.randint(self.vocabulary, ids.shape, generator=generator)
        shown = torch.where(chosen & (fate < 0.9), torch.where(fate < 0.8, self.mask_id, others), ids)
        framed = torch.cat([torch.tensor([self.first_id]), shown, torch.tensor([self.last_id])])
        return framed, F.pad(ids.where(chosen, IGNORED), (1, 1), value=IGNORED)
