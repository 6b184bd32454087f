"""What a step of the `data` layout takes: rows by speed, and gradients that travel while the last backward runs."""

from oddfleet.layouts.estimating import Estimator, Subject
from oddfleet.spec.estimate import Dealt, Estimate, Situation
from oddfleet.spec.options import Data, LayoutOptions
from oddfleet.spec.shares import normalise


class DataEstimator(Estimator):
    doubt = 0.0

    def __init__(self, subject: Subject) -> None:
        """It takes any model."""

    def variants(self, plain: Data, situation: Situation) -> list[LayoutOptions]:
        return [plain]

    def estimate(self, options: Data, situation: Situation) -> Estimate:
        demands, syncing = situation.demands, situation.syncing(situation.size)
        leads = [pace.update_seconds + own for pace, own in zip(situation.paces, syncing.own_seconds, strict=True)]
        # A gradient on its way to its bucket is there twice, and so are an optimizer's temporaries.
        held_bytes = demands.stored_bytes + demands.largest_bytes
        dealt = situation.deal_rows(leads, [held_bytes] * situation.size)
        busiest = max(dealt.seconds)
        return Estimate(
            options,
            normalise(dealt.rows),
            busiest + syncing.exposed_seconds(busiest, last_backward_seconds(situation, dealt), demands.arrivals),
            dealt.seconds,
            [held_bytes + max(each, demands.largest_bytes) for each in dealt.activation_bytes],
            "the gradients' transfer",
            in_parts=max(dealt.passes) > 1,
        )


def last_backward_seconds(situation: Situation, dealt: Dealt) -> float:
    """The shortest on any rank with rows: no gradient is ready on all before that begins."""
    seconds = [
        rows / passes * pace.row_seconds + pace.pass_seconds
        for rows, passes, pace in zip(dealt.rows, dealt.passes, situation.paces, strict=True)
        if rows
    ]
    return min(seconds) * (1 - situation.demands.forward_part)
