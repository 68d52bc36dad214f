"""Whether a fit ended far from its optimum.

A falling learning rate makes any fit's curve level off, so the curve cannot tell. Two large trial
steps from the end of the fit can: if either one lowers the loss a lot, the fit had far to go.
"""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.distributions import Transform

FAR_WIDER, FAR_FURTHER = 0.05, 0.1  # gains, as shares of the loss
FAR_WIDER_PER_WEIGHT = 0.1  # nats; the squared gradients' bias alone stays well under this
NEGLIGIBLE = 3.0  # nats


@torch.no_grad()
def has_converged(
    loss: Callable[[], float],
    kl: float,
    scales: Mapping[Tensor, tuple[Transform, Tensor]],
    halfway: Mapping[Tensor, Tensor],
    kl_weight: float,
) -> bool:
    """Try doubling the deviations, and try repeating the late progress of all other parameters.

    Args:
        loss: At the guide's present parameters, on the same rows and noise each time.
        kl: The fit's last KL, which sets the size of a loss whose terms happen to cancel.
        scales: Each mean-field scale's parameter, its transform, and a limit: the prior's.
        halfway: Each parameter's value halfway through the fit.
        kl_weight: What multiplies the KL in the loss.
    """
    now = loss()

    def gain(moves: Mapping[Tensor, Tensor]) -> float:
        kept = {parameter: parameter.clone() for parameter in moves}
        try:
            for parameter, value in moves.items():
                parameter.copy_(value)
            return now - loss()
        except torch.linalg.LinAlgError:
            return 0.0
        finally:
            for parameter, value in kept.items():
                parameter.copy_(value)

    wider = {
        parameter: transform.inv((2 * transform(parameter)).clamp(max=limit))
        for parameter, (transform, limit) in scales.items()
    }
    further = {p: 2 * p - value for p, value in halfway.items() if p not in scales}
    size, weights = max(abs(now), kl_weight * kl), sum(scale.numel() for scale in scales)
    far_wider = max(FAR_WIDER * size, FAR_WIDER_PER_WEIGHT * kl_weight * weights, NEGLIGIBLE)
    return not (gain(wider) > far_wider or gain(further) > max(FAR_FURTHER * size, NEGLIGIBLE))
