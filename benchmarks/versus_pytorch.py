"""Gallery programs, written again in PyTorch, beside the workbench's translation of them.

It needs `pip install torch`. They are written as its users write them: with Python's loops, rows
taken by iterating, and the library's own calls.
"""

import statistics
from collections.abc import Callable
from typing import Any

import jax
import torch
from torch import Tensor

import workbench as wb
from workbench.diagnostics.timing import paired_ratio
from workbench.gallery import EXAMPLES


def garch(params: Tensor, returns: Tensor) -> Any:
    (floor, shock, memory), var, nll = params, returns.new_ones(()), 0
    for r in returns:
        var, nll = floor + shock * r * r + memory * var, nll + var.log() + r * r / var
    return nll


def cartpole(weights: list[Tensor], s: Tensor, *, steps: int) -> Any:
    loss = 0
    for _ in range(steps):
        _, speed, angle, spin = s.unbind(1)
        hidden, sin, cos = ((s @ weights[0]).relu() @ weights[1]).relu(), angle.sin(), angle.cos()
        r = 9 * (hidden @ weights[2]).tanh() + 0.045 * spin**2 * sin
        q = (9.8 * sin - r * cos) / (0.65 - 0.4 * cos**2)
        s = s + 0.02 * torch.stack([speed, r - 0.045 * q * cos, spin, q], 1)
        margin = (2.4 - s[:, 0].abs()) * (0.21 - s[:, 2].abs())
        loss = loss + ((0.5 - margin.relu()) ** 2).sum()
    return loss


def heat(k: Tensor, u: Tensor, *, steps: int) -> Any:
    for _ in range(steps):
        u = u + k * (u.roll(1) - 2 * u + u.roll(-1))
    return (u**2).sum()


def factors(params: Any, series: Tensor) -> Any:
    move, loadings, log_noise = params
    eye = torch.eye(len(move), dtype=move.dtype)
    mean, cov, noise, misfit = move.new_zeros(len(move)), eye, log_noise.exp().diag(), 0
    for y in series:
        spread = loadings @ cov @ loadings.T + noise
        gain, surprise = torch.linalg.solve(spread, loadings @ cov).T, y - loadings @ mean
        misfit = misfit + surprise @ torch.linalg.solve(spread, surprise) + spread.slogdet()[1]
        mean, cov = move @ (mean + gain @ surprise), move @ (cov - gain @ loadings @ cov) @ move.T
        cov = cov + eye
    return misfit


def with_gradient(f: Callable[..., Any], **static: int) -> Callable[..., Any]:
    def rival(params: Any, *data: Any) -> Any:
        leaves = [x.requires_grad_() for x in jax.tree.leaves(params)]
        value = f(params, *data, **static)
        return value, torch.autograd.grad(value, leaves)

    return rival


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    torch.set_num_threads(1)
    ratios = []
    for own, size in {garch: "small", cartpole: "large", heat: "small", factors: "small"}.items():
        f, args = EXAMPLES[own.__name__].at(size)
        rivals = {"by hand": with_gradient(own, **f.keywords), "translated": "pytorch"}
        rows = wb.compare(f, *args, rivals=rivals, log=None)
        assert (rows.status == "ok").all(), rows
        *_, by_hand, translated = rows.itertuples()
        ratios.append(paired_ratio(translated.samples, by_hand.samples).median)
        took = f"{by_hand.time_s * 1e3:6.1f} ms"
        print(
            f"{own.__name__:9} by hand {took}; translated {ratios[-1]:.2f} times that", flush=True
        )
    print(f"the median is {statistics.median(ratios):.2f}, and the worst {max(ratios):.2f}")


if __name__ == "__main__":
    main()
