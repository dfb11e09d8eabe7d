"""Models that people fit, whose loops have no closed form: chains, filters, tables, simulators."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax


def regimes(params: Any, counts: Array) -> Array:
    """The log likelihood of counts whose Poisson rate follows a hidden Markov chain."""
    scores, log_rates = params
    switching = jax.nn.log_softmax(scores)

    def observe(belief: Array, count: Array) -> Any:
        seen = belief + count * log_rates - jnp.exp(log_rates)
        return jax.nn.logsumexp(switching.T + seen, axis=1), None

    return jax.nn.logsumexp(lax.scan(observe, jnp.zeros_like(log_rates), counts)[0])


def factors(params: Any, series: Array) -> Array:
    """The misfit of a dynamic factor model, by a Kalman filter with dense matrices."""
    move, loadings, log_noise = params

    def observe(state: Any, y: Array) -> Any:
        mean, cov = state
        spread = loadings @ cov @ loadings.T + jnp.diag(jnp.exp(log_noise))
        gain, surprise = jnp.linalg.solve(spread, loadings @ cov).T, y - loadings @ mean
        misfit = surprise @ jnp.linalg.solve(spread, surprise) + jnp.linalg.slogdet(spread)[1]
        cov = move @ (cov - gain @ loadings @ cov) @ move.T + jnp.eye(len(move))
        return (move @ (mean + gain @ surprise), cov), misfit

    return jnp.sum(lax.scan(observe, (jnp.zeros(len(move)), jnp.eye(len(move))), series)[1])


def alignment(matches: Array, gap: Array) -> Any:
    """The soft score of two sequences' best alignment, by the scores of matching their letters."""
    rows, columns = matches.shape

    def fill_row(i: Array, table: Array) -> Any:
        def fill(j: Array, table: Array) -> Array:
            skipped = jnp.logaddexp(table[i, j + 1], table[i + 1, j]) - gap
            return table.at[i + 1, j + 1].set(jnp.logaddexp(skipped, table[i, j] + matches[i, j]))

        return lax.fori_loop(0, columns, fill, table)

    return lax.fori_loop(0, rows, fill_row, jnp.zeros((rows + 1, columns + 1)))[-1, -1]


def patterns(start: Array, *, steps: int) -> Any:
    """The contrast that two reacting and diffusing chemicals reach, by how they start."""

    def spread(x: Array) -> Any:
        return sum(jnp.roll(x, by, axis) for by in (1, -1) for axis in (0, 1)) - 4 * x

    def react(_: Array, state: Any) -> Any:
        food, eater = state
        eaten = food * eater**2
        food = food + 0.16 * spread(food) - eaten + 0.04 * (1 - food)
        return food, eater + 0.08 * spread(eater) + eaten - 0.1 * eater

    return jnp.var(lax.fori_loop(0, steps, react, (start[0], start[1]))[1])


def dosing(log_rates: Array, doses: Array, levels: Array) -> Array:
    """The misfit of each patient's drug levels, with an elimination that saturates."""

    def patient(rates: Array, doses: Array, levels: Array) -> Array:
        def flow(amounts: Array) -> Array:
            gut, blood, tissue = amounts
            taken, moved = rates[0] * gut, rates[1] * (blood - tissue)
            return jnp.array([-taken, taken - moved - rates[2] * blood / (1 + blood), moved])

        def hour(amounts: Array, row: Any) -> Any:
            amounts = amounts.at[0].add(row[0])
            amounts = amounts + 0.2 * flow(amounts + 0.1 * flow(amounts))
            return amounts, (amounts[1] - row[1]) ** 2

        return jnp.sum(lax.scan(hour, jnp.zeros(3), (doses, levels))[1])

    return jnp.sum(jax.vmap(patient)(jnp.exp(log_rates), doses, levels))


def mastery(params: Array, pupils: Array, tasks: Array, solved: Array) -> Array:
    """The misfit of a tutor that updates one pupil's skill and one task's difficulty at a time."""

    def attempt(state: Any, row: Any) -> Any:
        (skill, difficulty), (pupil, task, outcome) = state, row
        surprise = outcome - jax.nn.sigmoid(skill[pupil] - difficulty[task])
        skill = skill.at[pupil].add(params[0] * surprise)
        return (skill, difficulty.at[task].add(-params[1] * surprise)), surprise**2

    start = jnp.zeros(1000), jnp.zeros(300)
    return jnp.mean(lax.scan(attempt, start, (pupils, tasks, solved))[1])


def arm(torques: Array) -> Array:
    """What it costs a two-link arm to reach and hold a pose, by its torques."""

    def move(state: Any, torque: Array) -> Any:
        angles, speeds = state
        bend, lean = jnp.cos(angles[1]), jnp.sin(angles[1])
        inertia = jnp.array([[2 + bend, (1 + bend) / 2], [(1 + bend) / 2, 0.6]])
        swing = lean / 2 * jnp.array([-speeds[1] * (2 * speeds[0] + speeds[1]), speeds[0] ** 2])
        speeds = speeds + 0.01 * jnp.linalg.solve(inertia, torque - swing - speeds)
        angles = angles + 0.01 * speeds
        return (angles, speeds), jnp.sum((angles - 1) ** 2 + 0.01 * torque**2)

    return jnp.sum(lax.scan(move, (jnp.zeros(2), jnp.zeros(2)), torques)[1])
