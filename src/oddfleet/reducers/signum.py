"""Signum: a majority vote on the signs of the ranks' momentum. A rank with no rows abstains. Bernstein et al. 2019."""

from torch import Tensor

from oddfleet.reducers.protocol import Reduction
from oddfleet.reducers.sign import SignReducer


class SignumReducer(SignReducer):
    def vote_of(self, step: Reduction) -> float:
        return float(step.weight > 0)

    def count(self, votes: Tensor, step: Reduction) -> Tensor:
        return votes.sign_()
