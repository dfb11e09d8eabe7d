"""Diffrax, Optimistix and Equinox's own loop, against the installed libraries and exact answers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, check, config, noise, temp_bytes

import workbench as wb

dfx = pytest.importorskip("diffrax")
eqx = pytest.importorskip("equinox")
optx = pytest.importorskip("optimistix")

RATES = np.array([1.1, 0.4])
TIMES = np.array([0.0, 0.3, 0.31, 1.2, 2.0])


def predation(t, y, k):
    return jnp.stack([k[0] * y[0] - y[0] * y[1], y[0] * y[1] - k[1] * y[1]])


def solve(k, solver=None, *, field=predation, end=2.0, first=0.1, **options):
    options = {"stepsize_controller": dfx.PIDController(1e-5, 1e-5)} | options
    start = jnp.array([1.0, 0.5], k.dtype)
    return dfx.diffeqsolve(
        dfx.ODETerm(field), solver or dfx.Bosh3(), 0, end, first, start, k, **options
    )


def saved(k, **options):
    return jnp.sum(jnp.sin(solve(k, saveat=dfx.SaveAt(ts=TIMES), **options).ys))


def kernels_in(fn, *args):
    text = jax.jit(fn).lower(*args).as_text()
    return text.count("custom_call @workbench_kernel"), text.count("stablehlo.while")


def test_a_solve_keeps_its_steps_and_statistics_and_is_one_kernel():
    def loss(k):
        solution = solve(k, dfx.Tsit5(), first=1.5, saveat=dfx.SaveAt(steps=True), max_steps=40)
        ys = jnp.where(jnp.isfinite(solution.ts)[:, None], solution.ys, 0)
        return jnp.sum(ys**2), (
            solution.ts,
            solution.stats,
            solution.result == dfx.RESULTS.successful,
        )

    ours = wb.value_and_grad(loss, has_aux=True, config=config())
    got, want = ours(RATES), jax.jit(jax.value_and_grad(loss, has_aux=True))(RATES)
    assert want[0][1][1]["num_rejected_steps"] > 0
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-9), got, want)
    assert kernels_in(ours, RATES) == (1, 0)


@pytest.mark.parametrize("decisions", [{}, {"kernel": False, "unroll_rows": False}], ids=str)
@pytest.mark.sweep
def test_saved_times(decisions):
    trace = check(saved, RATES, **decisions)
    closed = {loop["steps"][0]: loop["closed"] for loop in trace["loops"] if loop["steps"]}
    assert closed["it is Diffrax's loop over the steps of the solver"] is False
    assert closed["it is Diffrax's loop over the stages of one step"] is (not decisions)


def test_members_with_their_own_ends_and_jumps_run_in_chunks():
    def one(k, end, shared):
        control = dfx.ClipStepSizeController(dfx.PIDController(1e-5, 1e-5), jump_ts=end[None] / 2)

        def field(t, y, k):
            return predation(t, y, k) + shared * (t > end / 2)

        saveat = dfx.SaveAt(ts=TIMES * end / 2)
        return solve(k, field=field, end=end, saveat=saveat, stepsize_controller=control).ys

    def loss(ks, shared, ends):
        return jnp.sum(jnp.sin(jax.vmap(one, (0, 0, None))(ks, ends, shared)))

    ks, ends = RATES * np.exp(0.3 * noise(0, 19, 2)), np.linspace(0.5, 6, 19)
    trace = check(loss, ks, 0.3, ends, argnums=(0, 1), rtol=1e-8)
    assert "kernel_chunk" in {decision["name"] for decision in trace["decisions"]}


def test_a_batch_outside_the_gradient_needs_no_copy_of_the_outputs_for_each_step():
    ks = RATES * np.exp(0.3 * noise(1, 9, 2))
    theirs = jax.jit(jax.vmap(jax.grad(saved)))
    for ours in (
        jax.vmap(wb.grad(saved, config=config())),
        jax.vmap(jax.grad(wb.coarsen(saved, config=config()))),
    ):
        assert_close(jax.jit(ours)(ks), theirs(ks))


def test_forward_mode_and_a_hessian_work_where_jax_raises():
    def final(k):
        field = lambda t, y, k: jnp.array([[-k[0], 1.0], [-1.0, -k[1]]]) @ y  # noqa: E731
        return solve(
            k, dfx.Tsit5(), field=field, stepsize_controller=dfx.PIDController(1e-11, 1e-11)
        ).ys[0, 0]

    def exact(k):
        return (
            jax.scipy.linalg.expm(2 * jnp.array([[-k[0], 1.0], [-1.0, -k[1]]]))
            @ jnp.array([1.0, 0.5])
        )[0]

    with pytest.raises(TypeError, match="forward-mode"):
        jax.jacfwd(final)(RATES)
    ours = wb.coarsen(final, config=config())
    assert_close(jax.jacfwd(ours)(RATES), jax.jacfwd(exact)(RATES), 1e-8)
    assert_close(jax.hessian(ours)(RATES), jax.hessian(exact)(RATES), 1e-8)


def test_a_module_of_a_batch_of_solves_needs_only_jax():
    def loss(ks):
        return jnp.sum(jax.vmap(lambda k: solve(k, dfx.Heun(), throw=False).ys)(ks))

    ks = RATES * np.exp(0.3 * noise(5, 3, 2))
    exec(source := wb.explain(loss, ks).to_module(), scope := {})
    assert "import workbench" not in source and "rt." not in source
    assert_close(scope["value_and_grad"](ks), jax.value_and_grad(loss)(ks))


def test_an_implicit_solver_in_float32():
    with jax.enable_x64(False):
        control = dfx.PIDController(1e-3, 1e-3)
        loss = lambda k: jnp.sum(solve(k, dfx.Kvaerno3(), stepsize_controller=control).ys)  # noqa: E731
        check(loss, RATES.astype("float32"), rtol=1e-4)


def test_a_stochastic_solver_follows_the_same_brownian_path():
    def loss(k, key):
        path = dfx.VirtualBrownianTree(0, 1, 0.01, (2,), key)
        terms = dfx.MultiTerm(
            dfx.ODETerm(predation), dfx.ControlTerm(lambda t, y, k: jnp.diag(k * y / 4), path)
        )
        return jnp.sum(dfx.diffeqsolve(terms, dfx.Euler(), 0, 1, 0.05, jnp.ones(2), k).ys ** 2)

    check(loss, RATES, jax.random.PRNGKey(3))


def test_the_time_of_an_event():
    def hit(k):
        event = dfx.Event(lambda t, y, args, **_: y[0] - 0.2, optx.Newton(1e-10, 1e-10))
        control = dfx.PIDController(1e-10, 1e-10)
        return solve(
            k,
            dfx.Dopri5(),
            field=lambda t, y, k: -k * y,
            end=jnp.inf,
            event=event,
            stepsize_controller=control,
        ).ts[0]

    got = wb.value_and_grad(hit, config=config())(RATES)
    assert_close(got, jax.value_and_grad(lambda k: np.log(5) / k[0])(RATES), 1e-7)


def test_a_backsolve_keeps_its_own_inexact_rule_and_gets_kernels():
    options = {"stepsize_controller": dfx.ConstantStepSize(), "solver": dfx.Euler()}
    loss = lambda k, **more: jnp.sum(solve(k, **options, **more).ys)  # noqa: E731
    backsolved = lambda k: loss(k, adjoint=dfx.BacksolveAdjoint())  # noqa: E731
    check(backsolved, RATES)
    ours = wb.grad(backsolved, config=config())
    assert not np.allclose(ours(RATES), wb.grad(loss)(RATES), rtol=1e-2)
    assert kernels_in(ours, RATES) == (1, 0)


def test_errors_are_raised_as_the_library_raises_them():
    def loss(k, **options):
        def field(t, y, k):
            return eqx.error_if(predation(t, y, k), y[0] > 9, "the prey have overrun")

        return jnp.sum(solve(k, field=field, max_steps=60, **options).ys)

    ours = wb.value_and_grad(loss, config=config())
    assert_close(ours(RATES)[0], loss(RATES))
    for k, message in (([3.0, 9.0], "overrun"), ([1.0, np.nan], "maximum number of solver steps")):
        with pytest.raises(Exception, match=message):
            jax.block_until_ready(ours(jnp.array(k)))
    assert_close(ours(RATES)[0], loss(RATES))


def test_a_check_in_a_branch_that_is_not_taken_does_not_raise():
    def loss(xs):
        def step(total, x):
            checked = lambda: jnp.log(eqx.error_if(x, x <= 0, "not positive"))  # noqa: E731
            return total * 0.9 + jax.lax.cond(x > 0, checked, lambda: x), None

        return jax.lax.scan(step, 0.0, xs)[0]

    check(loss, noise(2, 300))
    check(loss, noise(2, 300), flatten=True, vectorise=True, precompute=True)


def test_a_loop_that_a_failed_check_would_not_end_is_not_run():
    def loss(x, count):
        count = eqx.error_if(count, count < 0, "a negative count")
        step = lambda state: (state[0] - 1, jnp.sin(state[1]))  # noqa: E731
        return jax.lax.while_loop(lambda state: state[0] != 0, step, (count, x))[1]

    ours = wb.grad(loss, config=config())
    assert_close(ours(1.0, jnp.array(2)), jnp.cos(jnp.sin(1.0)) * jnp.cos(1.0))
    with pytest.raises(Exception, match="negative count"):
        jax.block_until_ready(ours(1.0, jnp.array(-1)))


def test_equinoxs_loop_with_a_buffer_and_many_blocks_of_states():
    def loss(w, start):
        def step(state):
            k, x, rows = state
            x = jnp.tanh(w * x + 0.1) + 0.5 * jnp.roll(x, 1)
            return k + 1, x, rows.at[k].set(x[:3])

        state = 0, start, jnp.zeros((300, 3))
        test = lambda state: state[0] < 250 + jnp.sign(state[1][0])  # noqa: E731
        _, x, rows = eqx.internal.while_loop(
            test, step, state, max_steps=300, buffers=lambda x: x[2], kind="checkpointed"
        )
        return jnp.sum(rows**2) + jnp.mean(x)

    args = 0.3 * noise(3, 4000), noise(4, 4000)
    check(loss, *args, argnums=(0, 1))
    assert temp_bytes(wb.grad(loss), *args) < 2 * temp_bytes(jax.grad(loss), *args)


def test_a_rule_of_the_users_with_the_same_name_is_kept():
    @eqx.filter_custom_vjp
    def _checkpointed_while_loop(x):
        return jax.lax.while_loop(lambda y: y < 10, lambda y: 2 * y, x)

    _checkpointed_while_loop.def_fwd(lambda _, x: (_checkpointed_while_loop(x), None))
    _checkpointed_while_loop.def_bwd(lambda _, cotangent, *rest: 7 * cotangent)
    assert wb.grad(_checkpointed_while_loop, config=config())(1.0) == 7


def test_find_nan_names_the_line_in_the_vector_field():
    def field(t, y, k):
        level = jnp.sqrt(y[1] - 0.4)
        return k * level

    def loss(k):
        fixed = dfx.ConstantStepSize()
        return jnp.sum(solve(k, dfx.Euler(), field=field, stepsize_controller=fixed).ys)

    origin = wb.find_nan(loss, -RATES)
    assert origin.text == "level = jnp.sqrt(y[1] - 0.4)"
    y, steps = 0.5, 0
    while y >= 0.4:
        y, steps = y - 0.1 * RATES[1] * np.sqrt(y - 0.4), steps + 1
    assert (origin.phase, origin.iteration) == ("value", steps)
