"""What is searched: sites and their choices, candidates, and the trials made of them."""

import random
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from workbench.compiler.rewrite import Choice
from workbench.diagnostics.timing import Ratio

#: By the key that `Config.decisions` has for it, each choice that is not the default.
Settings = dict[str, Choice]

#: What is left of the weight of a site whose kernels take no time, since it may act on others.
_UNSEEN_SHARE = 0.2
_LARGE_BYTES = 2**23
#: A change that has come to nothing this often is not proposed again.
_MOST_IDLE = 2
#: A candidate becomes the best only if it is surely quicker, and by this much; or by the second, if
#: it takes much more memory.
_LEAST_GAIN, _LEAST_GAIN_IF_LARGER = 1.025, 1.2


class Site(NamedTuple):
    """One decision at one place."""

    group: str
    default: Choice
    choices: tuple[Choice, ...]
    #: How likely a change here is to pay.
    weight: float
    #: Its key in a config or store of the first release.
    former: str | None = None
    #: The keys of the sites that are like it, as in repeated layers. They are changed together.
    twins: tuple[str, ...] = ()
    line: str = ""
    #: For the cost model: its sizes, and the core's estimate of each choice in seconds.
    traits: Mapping[str, float] = {}
    estimates: Mapping[Choice, float] = {}
    #: The kind of the kernels that it acts on, if it is one kind; and their largest array's size.
    kernels: tuple[str | None, float] | None = None
    #: It is in the schedule of a kernel of ours, which is searched apart from the program.
    is_apart: bool = False


class Move(NamedTuple):
    key: str
    choice: Choice
    weight: float


@dataclass
class Trial:
    """A candidate and what became of it.

    `status` is "ok"; "same code"; "pinned", if it would cancel a pin; or a failure: "wrong",
    "error", "crash", "timeout" or "memory".
    """

    settings: Settings
    status: str = "ok"
    #: The sites that it has. An earlier pass's choices make and unmake those of later ones.
    sites: dict[str, Site] = field(default_factory=dict)
    #: Over the default, and over the best candidate at the time.
    speedup: float | None = None
    gain: Ratio | None = None
    #: That of `speedup`.
    interval: tuple[float, float] | None = None
    samples: list[float] = field(default_factory=list)
    compile_s: float | None = None
    temp_bytes: int | None = None
    error: float | None = None
    swell: dict[str, int] = field(default_factory=dict)
    #: A digest of the compiled code.
    code: str | None = None
    message: str = ""
    #: What its compiled code does, as `xla.hlo.summary` counts it, and the core's "estimate".
    work: dict[str, float] = field(default_factory=dict)
    #: The share of its time, or of an ancestor's, in the kernels of each kind and size.
    profile: dict[tuple[str, int], float] = field(default_factory=dict)
    #: For one call.
    seconds: float | None = None
    #: By the fingerprint of each subgraph that is a kernel of ours, the settings of its schedule.
    subgraphs: dict[str, Settings] = field(default_factory=dict)
    #: Its limit divided by its time, for the default and for a trial that gains.
    share_of_limit: float | None = None

    def is_much_larger_than(self, other: "Trial") -> bool:
        """A large buffer is quick only while the allocator happens to keep its pages mapped.

        That is likelier in a worker than in the user's process, so such a time is trusted less.
        """
        return (self.temp_bytes or 0) > 2 * (other.temp_bytes or 0) + _LARGE_BYTES

    def share_of(self, site: Site) -> float:
        """The measured share of the time that a site has a bearing on, or 1 if it is unknown."""
        if site.kernels is None or not self.profile:
            return 1.0
        kind, size = site.kernels
        return sum(
            share
            for (own, n), share in self.profile.items()
            if kind in (None, own) and size / 2 <= n <= 2 * size
        )


class Candidate(NamedTuple):
    settings: Settings
    #: The trial that it is a change of.
    parent: Trial
    #: The speedup that a cost model expects of it.
    predicted: float | None = None


def changed(
    parent: Trial, changes: Iterable[tuple[str, Choice]], *, with_twins: bool = True
) -> Settings:
    new = dict(changes)
    for key in [key for key in new if key in parent.sites] if with_twins else ():
        new = dict.fromkeys(parent.sites[key].twins, new[key]) | new
    # One axis of a region is tiled, so another takes its place.
    replaced = {"tile"} & set(map(decision_of, new))
    settings = {k: x for k, x in parent.settings.items() if decision_of(k) not in replaced} | new
    defaults = {key: site.default for key, site in parent.sites.items()}
    return {key: choice for key, choice in settings.items() if defaults.get(key) != choice}


def decision_of(key: str) -> str:
    return key.partition("@")[0]


class Space:
    """A search so far, as strategies see it: of the whole program, or of one kernel's schedule."""

    def __init__(
        self, default: Trial, groups: Collection[str], pinned: Collection[str], seed: int
    ) -> None:
        self.default = self.best = default
        #: The trials that gave a time, the default first.
        self.measured = [default]
        #: Those, and the ones whose code was that of another.
        self.built = [default]
        #: By the digest of each code that has been timed, its speedup.
        self.known = {str(default.code): 1.0}
        self.is_whole = True
        self.random = random.Random(seed)
        #: The share of the budget that is spent.
        self.progress = 0.0
        self._groups, self._pinned = groups, pinned
        self._asked = {frozen(default.settings)}
        #: What was asked of a parent, and came back as something else.
        self._fixed_up: set[tuple[object, int]] = set()
        #: How often a change was tried, by its decision, by its site, and by its very choice.
        self._tried = Counter[object]()
        #: How often a change left the code as it was.
        self._idle = Counter[tuple[str, Choice | None]]()

    def spawned(self, default: Trial) -> "Space":
        """The space of a subgraph, with the same passes and pins."""
        space = Space(default, self._groups, self._pinned, self.random.getrandbits(32))
        space.is_whole = False
        return space

    def is_pinned(self, key: str) -> bool:
        return key in self._pinned or decision_of(key) in self._pinned

    def is_free(self, key: str, site: Site) -> bool:
        """Whether this space's strategy may change it."""
        return not site.is_apart and self.may_set(key, site)

    def may_set(self, key: str, site: Site) -> bool:
        return (
            site.group in self._groups
            and not self.is_pinned(key)
            and site.former not in self._pinned
        )

    def moves(self, parent: Trial, group: str | None = None) -> list[Move]:
        """Each single change to `parent`. What has been tried weighs less."""
        tried = self._tried
        return [
            Move(
                key,
                choice,
                site.weight
                * min(1, _UNSEEN_SHARE + 2 * parent.share_of(site))
                / (1 + tried[decision_of(key),]) ** 0.5
                / (1 + tried[key]) ** 0.5
                / (1 + 3 * tried[key, choice]),
            )
            for key, site in parent.sites.items()
            if group in (None, site.group) and self.is_free(key, site)
            if site.twins[:1] in ((), (key,))
            for choice in site.choices
            if choice != parent.settings.get(key, site.default)
            if self._idle[key, choice] < _MOST_IDLE
        ]

    def neighbours(self, parent: Trial, group: str | None) -> list[tuple[Settings, float]]:
        """The candidates one move from `parent` that are new, each with the weight of its move."""
        found = ((changed(parent, [move[:2]]), move.weight) for move in self.moves(parent, group))
        return [(settings, weight) for settings, weight in found if self.is_new(settings, parent)]

    def neighbour(self, parent: Trial, group: str | None) -> Candidate | None:
        """One of them, drawn by weight."""
        if not (found := self.neighbours(parent, group)):
            return None
        settings, _ = self.random.choices(found, [weight**2 + 1e-12 for _, weight in found])[0]
        return Candidate(settings, parent)

    def add(self, trial: Trial, candidate: Candidate) -> None:
        """Fixing up, and dropping what had no site, may have made it other than what was asked."""
        asked, parent, _ = candidate
        if trial.sites and trial.settings.keys() - asked.keys():
            self._asked.discard(frozen(asked))
            self._fixed_up.add((frozen(asked), id(parent)))
        self._asked.add(frozen(trial.settings))
        trial.profile = trial.profile or parent.profile
        if trial.speedup and self.default.seconds:
            trial.seconds = self.default.seconds / trial.speedup
        self._idle.update(changes_of(trial.settings, parent) if trial.code == parent.code else [])
        if trial.status == "pinned" and len(changes := changes_of(asked, parent)) == 1:
            self._idle[changes[0]] = _MOST_IDLE
        self.built += [] if trial.speedup is None else [trial]
        self.measured += [trial] if trial.status == "ok" else []

    def select(self, trial: Trial, rival: Trial) -> bool:
        """Make the trial the best, if it has surely beaten the `rival` that it was timed beside."""
        if trial.status != "ok":
            return False
        assert trial.code is not None and trial.speedup is not None and trial.gain is not None
        self.known[trial.code] = trial.speedup
        # Beside other workers, its rival may have been overtaken meanwhile.
        is_ahead = rival is self.best or trial.speedup > (self.best.speedup or 1)
        least = _LEAST_GAIN_IF_LARGER if trial.is_much_larger_than(rival) else _LEAST_GAIN
        if is_ahead and trial.gain.low > 1 and trial.gain.median > least:
            self.best = trial
        return self.best is trial

    def is_new(self, settings: Settings, parent: Trial) -> bool:
        own = frozen(settings)
        return own not in self._asked and (own, id(parent)) not in self._fixed_up

    def note(self, settings: Settings, parent: Trial) -> None:
        self._asked.add(frozen(settings))
        for key, choice in changes_of(settings, parent):
            self._tried.update([(decision_of(key),), key, (key, choice)])


def changes_of(settings: Settings, parent: Trial) -> list[tuple[str, Choice | None]]:
    found = []
    for key in settings.keys() | parent.settings.keys():
        default = parent.sites[key].default if key in parent.sites else None
        if (choice := settings.get(key, default)) != parent.settings.get(key, default):
            found.append((key, choice))
    return found


def frozen(settings: Mapping[str, Choice]) -> frozenset[tuple[str, Choice]]:
    return frozenset(settings.items())
