"""The search and its strategies, on a made-up landscape whose best point is known."""

import math
from concurrent.futures import Future
from dataclasses import replace

import numpy as np
import pytest

from workbench.config import Config
from workbench.devices import current
from workbench.diagnostics.timing import Ratio
from workbench.experiments.columns import frame
from workbench.tuning import racing
from workbench.tuning.experience import lessons_in
from workbench.tuning.schedules import SCHEDULES
from workbench.tuning.search import SCHEDULED, Limits, Search
from workbench.tuning.space import Candidate, Site, Space, Trial
from workbench.tuning.store import Store, StoreError
from workbench.tuning.strategies import STRATEGIES, ModelBased
from workbench.tuning.strip import worth_table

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
    code, work = str(sorted(settings.items())), {"products f32": 1e6}
    return Trial(settings, sites=sites, speedup=speedup, code=code, work=work)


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


def searched(strategy="evolutionary", trials=45, store=None, pinned=(), lessons=(), **more):
    pool, default = more.pop("pool", Landscape()), more.pop("default", None) or outcome({})
    space, steps = Space(default, GROUPS, pinned, 0), []
    own = Search(
        space,
        ModelBased(space, lessons) if lessons else STRATEGIES[strategy](space),
        SCHEDULES["joint"],
        GROUPS,
        store or Store(None),
        Limits(math.inf, trials, 1, 1),
        lambda step, trial: steps.append((step, trial)),
        **more,
    )
    own.run(pool)
    return own, [each for each in steps if each[0].origin != "strip"]


def search(*args, **options):
    own, steps = searched(*args, **options)
    return own.space.best, steps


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
    assert len(steps) < 200


def test_the_cost_model_predicts_before_it_is_told_and_learns():
    _, steps = search("model", trials=20)
    assert all(step.candidate.predicted > 0 for step, _ in steps)
    space = Space(outcome({}), GROUPS, (), 0)

    def expected(model):
        return {str(x.settings): x.predicted for _, _, x in model._promises(space.default)}

    before = expected(model := ModelBased(space))
    # The cut is told to be slower than any prior can expect.
    for settings, speedup in (({"split_axis@a": True}, 1.5), ({"fuse@a": "cut"}, 0.1)):
        model.tell(Candidate(settings, space.default), replace(outcome(settings), speedup=speedup))
    change = {key: x / before[key] for key, x in expected(model).items()}
    assert change["{'fuse@a': 'cut'}"] < change["{'fuse@b': 'cut'}"] < 1
    assert change["{'tile@whole': 4}"] == 1


def test_the_cost_model_learns_from_a_log():
    def row(speedup, **more):
        config = Config(decisions={f"fuse@{edge}": "cut" for edge in more.pop("cuts", "")})
        known = {
            "kind": "trial",
            "run": "r",
            "fingerprint": "p",
            "device_kind": current().device_kind,
        }
        return known | {"speedup": speedup, "config": config.to_json()} | more

    rows = [row(1), row(0.5, cuts="a"), row(3, cuts="b"), row(9, cuts="c", device_kind="abacus")]
    lessons = lessons_in(frame(rows), "p")
    assert [(x.key, round(math.exp(x.gain), 3)) for x in lessons] == [
        ("fuse@a", 0.5),
        ("fuse@b", 3),
    ]
    assert search("model", trials=1)[1][0][1].settings != {"fuse@b": "cut"}
    assert search("model", trials=1, lessons=lessons)[1][0][1].settings == {"fuse@b": "cut"}


def test_a_little_speed_is_not_bought_with_much_memory(monkeypatch):
    def with_memory(asked, plain=outcome):
        trial = plain(asked)
        trial.temp_bytes = 2**20 if "fuse@b" in asked else 2**26
        trial.speedup *= 1 if "fuse@b" in asked or not asked else 1.1
        return trial

    monkeypatch.setitem(globals(), "outcome", with_memory)
    lean = {"split_axis@a": True, "fuse@b": "cut"}
    best, steps = search(trials=2, manual=[lean, {"split_axis@a": True}])
    assert steps[1][1].speedup > 1.1 * best.speedup
    assert best.settings == lean


def test_a_lone_decision_is_worth_the_whole_gain():
    own, _ = searched(trials=1, manual=[{"split_axis@a": True, "fuse@b": "cut"}])
    table = worth_table(own.space.best, own.space.default, own.worth, 1.5)
    assert list(zip(table.decision, table.worth, strict=True)) == [("split_axis", 1.5)]


def test_the_winner_is_stripped_and_each_part_is_weighed():
    own, _ = searched(trials=1, manual=[{"split_axis@a": True, "tile@split": 16, "fuse@b": "cut"}])
    assert own.space.best.settings == {"split_axis@a": True, "tile@split": 16}
    table = worth_table(own.space.best, own.space.default, own.worth, 3)
    # The tile's site comes of the split, and goes with it.
    assert dict(zip(table.decision, table.worth.round(2), strict=True)) == {
        "split_axis": 3,
        "tile": 2,
    }


@pytest.mark.parametrize(("share", "trials"), [(0.9, 3), (0.3, 12)])
def test_a_search_ends_early_near_the_limit(share, trials, monkeypatch):
    plain = outcome
    monkeypatch.setitem(globals(), "outcome", lambda x: replace(plain(x), share_of_limit=share))
    own, steps = searched("exhaustive", trials=12, pinned={"split_axis"})
    assert (len(steps), own.ended_at_peak) == (trials, share > 0.5)


def test_trials_go_where_the_time_is_and_twins_move_together():
    def site(size, *twins):
        return Site("fusion", "auto", ("auto", "cut"), 1, twins=twins, kernels=(None, size))

    twins = "fuse@a", "fuse@b"
    sites = dict.fromkeys(twins, site(10, *twins)) | {"fuse@c": site(1000)}
    default = Trial({}, sites=sites, profile={("dot", 10): 0.95, ("sum", 1000): 0.05})
    (both, heavy), (one, light) = Space(default, GROUPS, (), 0).neighbours(default, None)
    assert (tuple(both), tuple(one)) == (twins, ("fuse@c",)) and heavy > 3 * light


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


class WithKernel:
    """Half the time is in a kernel, whose tile exists only with rows in the lanes.

    A cut leaves the kernel as it is. A split makes another, which is slower until it is tuned.
    """

    size = 1

    def __init__(self, is_faithful=True):
        self.is_faithful = is_faithful

    @staticmethod
    def alone(fingerprint, asked):
        sites = {"kernel_lanes@a": Site("layout", "batch", ("batch", "rows"), 1)}
        sites["kernel_unroll@a"] = Site("tiling", 4, (1, 4), 1)
        if asked.get("kernel_lanes@a") == "rows":
            sites["kernel_tile@a"] = Site("tiling", 0, (0, 8), 1)
        settings = {k: x for k, x in asked.items() if k in sites and x != sites[k].default}
        factors = {"kernel_lanes@a": 1.25, "kernel_tile@a": 1.6, "kernel_unroll@a": 0.9}
        factors["kernel_unroll@a"] = 5 if fingerprint == "split" else 0.9
        speedup = math.prod(map(factors.get, settings))
        seconds = (0.6 if fingerprint == "split" else 0.5) / speedup
        return Trial(
            settings, sites=sites, speedup=speedup, code=str(sorted(settings)), seconds=seconds
        )

    def whole(self, asked):
        fingerprint = "split" if asked.get("split_axis@a") else "plain"
        own = self.alone(fingerprint, asked)
        sites = {key: site._replace(is_apart=True) for key, site in own.sites.items()}
        sites["split_axis@a"] = Site("layout", False, (True, False), 1)
        sites["fuse@a"] = Site("fusion", "auto", ("auto", "cut"), 1)
        settings = {k: x for k, x in asked.items() if k in sites and x != sites[k].default}
        inside = own.seconds if self.is_faithful else own.seconds * own.speedup
        seconds = inside + (0.4 if "fuse@a" in settings else 0.5)
        known = {"code": str(sorted(settings)), "subgraphs": {fingerprint: own.settings}}
        return Trial(settings, sites=sites, speedup=1 / seconds, seconds=seconds, **known)

    def submit(self, request):
        asked, future = request.settings, Future()
        trial = self.alone(request.subgraph[0], asked) if request.subgraph else self.whole(asked)
        if trial.code in request.known:
            trial.status = "same code"
        trial.gain = Ratio(*[trial.speedup / request.best_speedup] * 3)
        future.set_result(trial)
        return future


def searched_with_kernel(pool, strategy="model", **options):
    return searched(strategy, trials=200, pool=pool, default=pool.whole({}), **options)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_each_strategy_tunes_kernels_alone_and_jointly_with_the_graph(strategy):
    own, steps = searched_with_kernel(WithKernel(), strategy)
    wanted = {"split_axis@a", "fuse@a", "kernel_lanes@a", "kernel_unroll@a"}
    assert own.space.best.settings.keys() >= wanted
    assert ("kernel_tile@a" in own.space.best.settings) == (strategy != "random")
    assert any(trial.code == own.space.best.code for step, trial in steps if not step.alone)
    # Four programs have two kernels among them, and no schedule of either is timed twice.
    timed = [(x.alone[0].fingerprint, y.code) for x, y in steps if x.alone and y.status == "ok"]
    assert len(set(timed)) == len(timed) and {name for name, _ in timed} == {"plain", "split"}
    # A schedule's row has the settings and the speedup that the whole program would have.
    for step, trial in steps:
        if step.alone and trial.speedup:
            assert trial.speedup == pytest.approx(WithKernel().whole(trial.settings).speedup)


def test_a_schedule_that_gains_only_alone_is_not_kept():
    own, steps = searched_with_kernel(WithKernel(is_faithful=False))
    assert any(step.origin == SCHEDULED for step, _ in steps)
    assert own.space.best.settings == {"fuse@a": "cut"}


def test_a_pinned_schedule_is_not_searched():
    _, steps = searched_with_kernel(WithKernel(), pinned={"kernel_lanes"})
    made = {key for _, trial in steps for key in trial.settings}
    assert made == {"split_axis@a", "fuse@a", "kernel_unroll@a"}
    _, steps = searched_with_kernel(WithKernel(), pinned={"kernel_lanes", "kernel_unroll"})
    assert steps and not any(step.alone for step, _ in steps)


def test_the_default_strategy_leaves_a_local_optimum(monkeypatch):
    def deceptive(asked):
        sites = {f"fuse@{edge}": Site("fusion", "auto", ("auto", "cut"), 1) for edge in "abcd"}
        cuts = "".join(sorted(key[-1] for key in asked))
        speedup = {"": 1, "a": 1.2, "bcd": 2}.get(cuts, 0.9)
        return Trial(dict(asked), sites=sites, speedup=speedup, code=cuts)

    monkeypatch.setitem(globals(), "outcome", deceptive)
    assert search("model", trials=15)[0].speedup == 2


def test_the_default_strategy_crosses_the_best_with_what_paid_elsewhere():
    space = Space(outcome({}), GROUPS, (), 0)
    model = ModelBased(space)
    for key, speedup in (("fuse@a", 2), ("fuse@b", 1.8)):
        candidate, trial = Candidate({key: "cut"}, space.default), outcome({key: "cut"})
        trial.speedup, trial.gain = speedup, Ratio(*[speedup / space.best.speedup] * 3)
        space.add(trial, candidate)
        space.select(trial, space.best)
        model.tell(candidate, trial)
    ((_, group, cross),) = model._crosses()
    assert (group, cross.settings) == ("fusion", {"fuse@a": "cut", "fuse@b": "cut"})
    assert model.ask("fusion").settings == cross.settings


@pytest.mark.parametrize(("outliers", "rounds"), [(0, 12), (3, 36)])
def test_a_gain_that_noise_leaves_in_doubt_is_timed_for_longer(outliers, rounds, monkeypatch):
    def scripted(calls, *, rounds, **_):
        own = np.where(np.arange(rounds) < outliers * (rounds == 12), 2, 0.8)
        return {"best": np.ones(rounds), "own": own}

    monkeypatch.setattr(racing, "interleaved", scripted)
    request = racing.Request({}, {}, 1.0, {}, 1, 1)
    trial = racing.Judge([], 1, 1)(Trial({}, code="a"), list, list, request)
    assert len(trial.samples) == rounds and trial.gain.low > 1
