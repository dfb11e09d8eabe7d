"""The figures of the coarsening paper, beside ours.

They are the speedups of differentiation in Table 3 of Shen et al., "Coarsening Optimization for
Differentiable Programming", OOPSLA 2021, doi:10.1145/3485507.
"""

import pandas as pd

from workbench.diagnostics.tables import Table, times
from workbench.experiments.bench import cases
from workbench.experiments.tables import interval, over, rivals_of
from workbench.experiments.variants import COARSENED, WITHOUT_PHI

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
    "each one at run time, as eager PyTorch does. So a figure over pytorch is in the paper's own "
    "terms, and one over JAX with no jit is near them. Most of such a gain is any compiler's: "
    "jax.jit(jax.value_and_grad(f)), called jit(grad), has already removed that cost.",
    "The programs are written from the paper's descriptions, and walker stands in for QWOP.",
)


def beside_the_paper(rows: pd.DataFrame) -> Table:
    """A line for each of the paper's configurations that the benchmark's `rows` have."""
    found = [x for x in cases(rows) if (x[COARSENED]["program"], x[COARSENED]["size"]) in SPEEDUPS]
    rivals = dict.fromkeys(name for case in found for name in rivals_of(list(case.values())))
    names, cells = sorted(rivals, key=lambda name: name != "pytorch"), []
    for case in found:
        ours = case[COARSENED]
        key = ours["program"], ours["size"]
        own = times(ours["speedup"]), interval(ours), times(case[WITHOUT_PHI]["speedup"])
        others = (over(ours, case.get(name)) for name in names)
        cells.append([*key, *map(times, SPEEDUPS[key]), *own, *others])
    header = ["program", "size", "paper, server", "paper, laptop"]
    header += ["ours, over jit(grad)", "95% interval", "without phi"]
    header += [f"ours, over {name.removeprefix('grad, ')}" for name in names]
    return Table(header, cells, 2, _NOTES)
