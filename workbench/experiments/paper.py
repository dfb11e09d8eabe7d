"""The figures of the coarsening paper, beside ours.

They are the speedups of differentiation in Table 3 of Shen et al., "Coarsening Optimization for
Differentiable Programming", OOPSLA 2021, doi:10.1145/3485507.
"""

import pandas as pd

from workbench.diagnostics.tables import Table, times
from workbench.experiments.bench import WITHOUT_PHI, cases
from workbench.experiments.compare import COARSENED, UNJITTED
from workbench.experiments.tables import interval

#: For each program and size, on the paper's server and on its laptop.
SPEEDUPS = {
    ("bgd", "200"): (27.44, 25.15),
    ("bgd", "1000"): (26.18, 23.43),
    ("bgd", "2000"): (26.82, 24.23),
    ("brachistochrone", "200"): (1.10, 1.03),
    ("brachistochrone", "400"): (1.22, 1.08),
    ("brachistochrone", "1000"): (1.41, 1.42),
    ("cartpole", "6"): (1.11, 1.12),
    ("cartpole", "8"): (1.08, 1.08),
    ("cartpole", "10"): (1.12, 1.09),
    ("hmc", "100x1"): (4.29, 4.42),
    ("hmc", "1000x2"): (2.86, 3.13),
    ("hmc", "800x3"): (2.54, 2.67),
    ("springs", "10"): (6.62, 5.72),
    ("springs", "20"): (4.09, 4.17),
    ("springs", "40"): (4.52, 2.46),
    ("walker", "light"): (1.35, 1.35),
    ("walker", "medium"): (1.44, 1.40),
    ("walker", "heavy"): (1.52, 1.47),
}

_NOTES = (
    "The paper's figures are from Table 3 of Shen et al., OOPSLA 2021, doi:10.1145/3485507.",
    "The baselines differ. The paper's is a Kotlin tool that overloads operators and pays for "
    "each one at run time. Ours is jax.jit(jax.value_and_grad(f)), which has already removed that "
    "cost. The last column is over JAX with no jit, which is nearer to the paper's baseline; "
    "most of that gain is jit's own.",
    "The programs are written from the paper's descriptions, and walker stands in for QWOP.",
)


def beside_the_paper(rows: pd.DataFrame) -> Table:
    """A line for each of the paper's configurations that the benchmark's `rows` have."""
    cells = []
    for case in cases(rows):
        ours = case[COARSENED]
        if (key := (ours["program"], ours["size"])) in SPEEDUPS:
            eager = case[UNJITTED]["time_s"] / ours["time_s"] if UNJITTED in case else None
            own = times(ours["speedup"]), interval(ours), times(case[WITHOUT_PHI]["speedup"])
            cells.append([*key, *map(times, SPEEDUPS[key]), *own, times(eager)])
    header = ["program", "size", "paper, server", "paper, laptop"]
    header += ["ours, over jit(grad)", "95% interval", "without phi", "ours, over no jit"]
    return Table(header, cells, 2, _NOTES)
