"""Search strategies, each in one file behind `Strategy`."""

from workbench.tuning.strategies.annealing import Annealing
from workbench.tuning.strategies.base import Strategy
from workbench.tuning.strategies.blind import Exhaustive, Random
from workbench.tuning.strategies.evolution import Evolution
from workbench.tuning.strategies.model import ModelBased
from workbench.tuning.strategies.policy import PolicyGradient

STRATEGIES: dict[str, type[Strategy]] = {
    "exhaustive": Exhaustive,
    "random": Random,
    "annealing": Annealing,
    "evolutionary": Evolution,
    "model": ModelBased,
    "policy": PolicyGradient,
}

DEFAULT_STRATEGY = "model"

__all__ = ["DEFAULT_STRATEGY", "STRATEGIES", "ModelBased", "Strategy"]
