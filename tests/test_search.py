"""The search and its strategies, on a made-up landscape whose best point is known."""

import math
from concurrent.futures import Future

import pytest

from workbench.experiments.timing import Ratio
from workbench.tuning.schedules import SCHEDULES
from workbench.tuning.search import Limits, Search
from workbench.tuning.space import Site, Space, Trial
from workbench.tuning.store import Store, StoreError
from workbench.tuning.strategies import STRATEGIES

GROUPS = ["layout", "fusion", "tiling"]


def outcome(asked):
    """A split pays, and makes a new site at which one tile size pays. Cutting edge c crashes."""
    sites = {"split_axis@a": Site("layout", False, (True, False), 1)}
    sites |= {f"fuse@{edge}": Site("fusion", "auto", ("auto", "cut"), 1) for edge in "abc"}
    tile = "tile@split" if asked.get("split_axis@a") else "tile@whole"
    sites[tile] = Site("tiling", 0, (0, 4, 16), 1)
    settings = {k: x for k, x in asked.items() if k in sites and x != sites[k].default}
    if "fuse@c" in settings:
        return Trial(settings, "crash")
    factors = {("split_axis@a", True): 1.5, ("tile@split", 16): 2, ("fuse@a", "cut"): 0.7}
    speedup = math.prod(factors.get(each, 0.99) for each in settings.items())
    return Trial(settings, sites=sites, speedup=speedup, code=str(sorted(settings.items())))


class Landscape:
    size = 1

    def submit(self, request):
        trial, future = outcome(request.settings), Future()
        if trial.code in request.known:
            trial.status = "same code"
        elif trial.speedup:
            trial.gain = Ratio(*[trial.speedup / request.best_speedup] * 3)
        future.set_result(trial)
        return future


def search(strategy="evolutionary", schedule="joint", trials=45, store=None, pinned=(), seed=0):
    space, steps = Space(outcome({}), GROUPS, pinned, seed), []
    Search(
        space,
        STRATEGIES[strategy](space),
        SCHEDULES[schedule],
        GROUPS,
        store or Store(None),
        Limits(math.inf, trials, 1, 1),
        lambda step, trial: steps.append((step, trial)),
    ).run(Landscape())
    return space.best, steps


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_each_strategy_finds_the_gain_and_asks_for_nothing_twice(strategy):
    best, steps = search(strategy, trials=60 if strategy == "exhaustive" else 25)
    # Random search changes only the default, and so never sees a site that a change makes.
    assert best.speedup > (1.4 if strategy == "random" else 2.9)
    asked = [(str(step.candidate.settings), id(step.candidate.parent)) for step, _ in steps]
    assert len(set(asked)) == len(asked)
    assert search(strategy, trials=len(steps))[1][0][0] == steps[0][0]


def test_exhaustive_search_ends_when_it_has_seen_every_candidate():
    _, steps = search("exhaustive", trials=1000)
    assert len({trial.code for _, trial in steps if trial.status == "ok"}) == 2 * 4 * 3 - 1


def test_the_cost_model_predicts_before_it_is_told():
    _, steps = search("model", trials=20)
    assert [step.candidate.predicted is not None for step, _ in steps[:8]] == [False] * 7 + [True]


def test_schedules_order_the_passes():
    def order(schedule):
        return "".join(GROUPS[SCHEDULES[schedule](GROUPS, k, (k + 0.5) / 12)][0] for k in range(12))

    assert list(map(order, SCHEDULES)) == ["llllfffftttt", "lftlftlftlft", "lftlftllfftt"]


def test_a_pinned_decision_is_never_changed():
    _, steps = search("exhaustive", pinned={"fuse", "tile@split"})
    assert {key for _, trial in steps for key in trial.settings} == {"split_axis@a", "tile@whole"}


def test_a_new_site_takes_its_stored_choice(tmp_path):
    path = tmp_path / "store.sqlite"
    Store(path).save(Trial({"tile@split": 16}))
    best, steps = search(trials=1, store=Store(path))
    assert steps[0][0].candidate.settings == {"split_axis@a": True}
    assert best.settings == {"split_axis@a": True, "tile@split": 16}


def test_a_file_that_is_no_store_is_left_alone(tmp_path):
    (path := tmp_path / "notes.txt").write_text("not a database, but precious")
    with pytest.raises(StoreError, match=r"notes\.txt"):
        Store(path)
    assert path.read_text() == "not a database, but precious"
