"""Train the prior of the tuner's cost model: python benchmarks/prior.py [TRIALS.jsonl]

It walks at random through the decisions of generated networks and of programs with loops, their
kernels' schedules included, and times each step beside the one before. The trials are kept in the
file, and a program that is there is skipped.
It prints the rank correlation on programs that are held out, and writes `tuning/prior.npz`.
It needs scikit-learn, which the extra `prior` installs.
"""

import json
import math
import sys
import threading
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from field_programs import ARGUMENTS
from networks import THEMES, Network
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.model_selection import GroupKFold

import workbench as wb
from workbench.gallery import EXAMPLES
from workbench.tuning import features
from workbench.tuning.forest import PRIOR, Forest, encoded
from workbench.tuning.space import Candidate, Space, Trial, changed, decision_of
from workbench.tuning.strategies import Strategy
from workbench.tuning.strategies.model import gain_of, move_of, targets

NETWORKS, NETWORK_SECONDS, LOOP_SECONDS = 35, 25, 20
GALLERY = """bgd brachistochrone cartpole hmc springs walker ridge heat option garch kalman epidemic
    regimes factors alignment patterns dosing mastery arm""".split()
#: The other field programs are left for `search.py`.
FIELDS = list(ARGUMENTS)[::2]


def programs() -> Iterator[tuple[str, str, Any, Any, bool]]:
    """Each with its name, its theme, and whether it is tuned as a function that JAX has derived."""
    for seed in range(NETWORKS):
        with jax.enable_x64(seed % 5 == 4):
            network = Network(seed)
            is_derived = seed // len(THEMES) % 2 == 0
            yield (
                f"network {seed}",
                network.theme,
                network,
                (network.weights, network.x),
                is_derived,
            )
    for name in GALLERY:
        with jax.enable_x64(True):
            yield name, name, *EXAMPLES[name].at("large"), False
    for f in FIELDS:
        with jax.enable_x64(True):
            args = jax.tree.map(jnp.asarray, ARGUMENTS[f](np.random.default_rng(0)))
            yield f.__name__, f.__name__, f, args, False


def walk(f: Any, args: Any, is_derived: bool, budget_s: float) -> list[dict[str, Any]]:
    rows, stop = [], threading.Event()

    class Walk(Strategy):
        """It draws a decision, and then one of its moves. It stays wherever it loses little."""

        def __init__(self, space: Space) -> None:
            super().__init__(space)
            self.current = space.default

        def ask(self, group: str) -> Candidate | None:
            space, by_decision = self.space, defaultdict(list)
            for move in space.moves(self.current):
                if space.is_new(changed(self.current, [move[:2]]), self.current):
                    by_decision[decision_of(move.key)].append(move)
            if not by_decision or space.progress > 0.95:
                return stop.set() if space.is_whole else None
            odds = [sum(move.weight for move in own) + 1e-9 for own in by_decision.values()]
            (own,) = space.random.choices(list(by_decision.values()), np.power(odds, 0.7))
            (move,) = space.random.choices(own, [move.weight + 1e-9 for move in own])
            return Candidate(changed(self.current, [move[:2]]), self.current)

        def tell(self, candidate: Candidate, trial: Trial) -> None:
            parent = candidate.parent
            gain = math.log(trial.gain.median) if trial.gain else gain_of(candidate, trial)
            if move := move_of(candidate):
                known = features.of_parent(parent) | features.of_move(parent, *move)
                rows.append({"move": move, "status": trial.status, "gain": gain, "features": known})
            if trial.status == "ok" and gain > self.space.random.choice([-0.05, 0.03, 0.03]):
                self.current = trial
            # A trial is timed beside the best, which so has to be its parent.
            self.space.best = self.current

    options: Any = {"budget_s": budget_s, "strategy": Walk, "stop": stop, "progress": False}
    if is_derived:
        wb.tune(jax.value_and_grad(f), *args, log=None, **options)
    else:
        wb.tune(f, *args, argnums=0, log=None, **options)
    return rows


def collect(path: Path) -> None:
    done = {row["program"] for row in read(path)}
    for name, theme, f, args, is_derived in programs():
        if name not in done:
            budget_s = NETWORK_SECONDS if isinstance(f, Network) else LOOP_SECONDS
            rows = walk(f, args, is_derived, budget_s)
            with path.open("a") as file:
                file.writelines(
                    json.dumps(x | {"program": name, "theme": theme}) + "\n" for x in rows
                )
            print(f"{name:16} {theme:14} {len(rows)} trials", flush=True)


def read(path: Path) -> list[dict[str, Any]]:
    return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []


def fitted(rows: list[dict[str, Any]]) -> Forest:
    names = sorted({name for row in rows for name in row["features"]})
    model = ExtraTreesRegressor(60, min_samples_leaf=3, max_features=0.3, random_state=0)
    model.fit(encoded([row["features"] for row in rows], names), [targets(x["gain"]) for x in rows])
    trees = [each.tree_ for each in model.estimators_]
    roots = np.cumsum([0, *(tree.node_count for tree in trees[:-1])])

    def children(tree: Any) -> np.ndarray:
        both = np.stack([tree.children_left, tree.children_right], 1)
        return np.where(both < 0, np.arange(tree.node_count)[:, None], both)

    return Forest(
        np.array(names),
        roots,
        np.concatenate([tree.feature.clip(0) for tree in trees]).astype("i2"),
        np.concatenate([tree.threshold for tree in trees]).astype("f4"),
        np.concatenate([root + children(x) for root, x in zip(roots, trees, strict=True)]).astype(
            "i4"
        ),
        np.concatenate([tree.value[:, :, 0] for tree in trees]).astype("f2"),
    )


def held_out(rows: list[dict[str, Any]], by: str) -> pd.Series:
    """For each program, Spearman's correlation of its gains with those of a model of the others."""
    table = pd.DataFrame(rows).assign(predicted=0.0)
    for seen, unseen in GroupKFold(10).split(rows, groups=table[by]):
        forest = fitted([rows[k] for k in seen])
        table.loc[unseen, "predicted"] = forest.predict(list(table.features[unseen]))[:, 0]
    return table.groupby("program").apply(lambda x: x.predicted.corr(x.gain, method="spearman"))


if __name__ == "__main__":
    trials = Path(sys.argv[1] if sys.argv[1:] else "prior-trials.jsonl")
    collect(trials)
    found = read(trials)
    for by in ("program", "theme"):
        print(f"{len(found)} trials, each {by} held out: {held_out(found, by).median():.2f}")
    np.savez_compressed(PRIOR, **fitted(found)._asdict())
