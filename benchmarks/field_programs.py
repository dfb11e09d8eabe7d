"""Model-written programs from twenty fields, for benchmarks.

Each program has a sequential loop that carries state, returns one real scalar, and is
differentiated by its first argument. The programs expect float64, so the caller must turn on
`jax_enable_x64`. `ARGUMENTS` maps each program to a function that draws synthetic arguments
from a NumPy generator.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import cho_solve

# These six programs run batches of independent simulations.


def battery_cells(params, current, measured):
    """Electrochemistry: fit each cell's own equivalent circuit to its discharge voltage."""
    soc_table = jnp.array([0.0, 0.05, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 1.0])
    ocv_table = jnp.array([3.0, 3.35, 3.48, 3.58, 3.65, 3.72, 3.85, 3.99, 4.08, 4.2])
    dt = 2.0

    def simulate(cell):
        decay = jnp.exp(-dt / cell["tau"])

        def step(state, amps):
            soc, polarisation, kelvin = state
            ohms = cell["r0"] * jnp.exp(2400.0 * (1 / kelvin - 1 / 298.15))
            polarisation = decay * polarisation + cell["r"] * (1 - decay) * amps
            drop = ohms * amps + polarisation.sum()
            soc = soc - amps * dt / (3600 * cell["capacity"])
            kelvin = kelvin + dt * (amps * drop - 0.08 * (kelvin - 298.15)) / 45.0
            return (soc, polarisation, kelvin), jnp.interp(soc, soc_table, ocv_table) - drop

        return lax.scan(step, (0.95, jnp.zeros(2), 298.15), current)[1]

    return jnp.sqrt(jnp.mean((jax.vmap(simulate)(params) - measured) ** 2))


def crop_yield(params, temperature, radiation, observed):
    """Agronomy: calibrate one wheat cultivar's light use against the yields of many plots."""
    efficiency, extinction, leaf_area, base, flowering, senescence = params
    plots = temperature.shape[1]

    def day(state, weather):
        degree_days, lai, grain = state
        celsius, sunlight = weather
        warmth = jnp.maximum(celsius - base, 0.0)
        degree_days += warmth
        stress = jnp.clip(1 - 0.0025 * (celsius - 18.0) ** 2, 0.0, 1.0)
        growth = efficiency * stress * 0.5 * sunlight * (1 - jnp.exp(-extinction * lai))
        filling = jax.nn.sigmoid((degree_days - flowering) / 80.0)
        lai += 0.4 * leaf_area * growth * (1 - filling) - senescence * warmth * filling * lai
        return (degree_days, lai, grain + 0.8 * filling * growth), None

    sown = (jnp.zeros(plots), jnp.full(plots, 0.05), jnp.zeros(plots))
    (_, _, grain), _ = lax.scan(day, sown, (temperature, radiation))
    return jnp.mean((grain / 100.0 - observed) ** 2)


def radial_velocity(planet, times, velocity, sigma):
    """Astronomy: fit an orbit, iterating Kepler's equation until each epoch has converged."""
    ecc = planet["eccentricity"]
    mean_anomaly = jnp.mod(
        2 * jnp.pi * (times - planet["periastron"]) / planet["period"], 2 * jnp.pi
    )

    def newton(_, state):
        anomaly, done = state
        correction = (anomaly - ecc * jnp.sin(anomaly) - mean_anomaly) / (
            1 - ecc * jnp.cos(anomaly)
        )
        anomaly = jnp.where(done, anomaly, anomaly - correction)
        return anomaly, done | (jnp.abs(correction) < 1e-10)

    start = (jnp.full_like(times, jnp.pi), jnp.zeros(times.shape, bool))
    anomaly, _ = lax.fori_loop(0, 15, newton, start)
    true_anomaly = 2 * jnp.arctan2(
        jnp.sqrt(1 + ecc) * jnp.sin(anomaly / 2), jnp.sqrt(1 - ecc) * jnp.cos(anomaly / 2)
    )
    omega = planet["omega"]
    model = planet["amplitude"] * (jnp.cos(true_anomaly + omega) + ecc * jnp.cos(omega))
    variance = sigma**2 + planet["jitter"] ** 2
    return 0.5 * jnp.sum((velocity - model) ** 2 / variance + jnp.log(variance))


def mri_pulse(pulse, offsets, b1_scale):
    """Medical imaging: shape a pulse that tips one slice of spins under the Bloch equations."""
    dt, t1, t2 = 1e-2, 900.0, 60.0  # The times are in milliseconds.
    relaxation = jnp.exp(-dt / jnp.array([t2, t2, t1]))

    def spin(offset, scale):
        def step(m, rf):
            field = jnp.array([scale * rf[0], scale * rf[1], offset])
            strength = jnp.linalg.norm(field)
            axis = field / strength
            c, s = jnp.cos(strength * dt), jnp.sin(strength * dt)
            m = c * m - s * jnp.cross(axis, m) + (1 - c) * jnp.dot(axis, m) * axis
            return (m * relaxation).at[2].add(1 - relaxation[2]), None

        return lax.scan(step, jnp.array([0.0, 0.0, 1.0]), pulse)[0]

    final = jax.vmap(spin)(offsets, b1_scale)
    target = jnp.where(jnp.abs(offsets) < 4.0, 0.0, 1.0)
    return jnp.mean((final[:, 2] - target) ** 2) + 1e-2 * jnp.mean(pulse**2)


def household_savings(theta, initial_wealth, seed):
    """Economics: match the mean wealth and consumption of households with random incomes."""
    persistence, volatility, propensity, buffer, rate = theta

    def life(key, wealth):
        def quarter(state, key):
            assets, log_income = state
            log_income = persistence * log_income + volatility * jax.random.normal(key)
            cash = (1 + rate) * assets + jnp.exp(log_income)
            consumption = cash - (1 - propensity) * jax.nn.softplus(cash - buffer)
            return (cash - consumption, log_income), consumption

        (assets, _), consumption = lax.scan(quarter, (wealth, 0.0), jax.random.split(key, 160))
        return jnp.array([assets, assets**2, consumption.mean()])

    keys = jax.random.split(jax.random.PRNGKey(seed), len(initial_wealth))
    first, second, consumption = jax.vmap(life)(keys, initial_wealth).mean(axis=0)
    dispersion = jnp.sqrt(second - first**2) / first
    return jnp.log(first / consumption / 4.0) ** 2 + (dispersion - 0.9) ** 2


def bandit_learning(traits, choices, rewards):
    """Psychology: score each subject's choices among four arms under delta-rule learning."""
    subjects = jnp.arange(traits.shape[0])
    gain_rate, loss_rate, forgetting = jax.nn.sigmoid(traits[:, :3]).T
    sharpness, stickiness = jnp.exp(traits[:, 3:4]), traits[:, 4:5]

    def trial(state, data):
        values, previous = state
        choice, reward = data
        log_p = jax.nn.log_softmax(sharpness * values + stickiness * previous)
        error = reward - values[subjects, choice]
        values = values.at[subjects, choice].add(jnp.where(error > 0, gain_rate, loss_rate) * error)
        values = values + 0.1 * forgetting[:, None] * (0.5 - values)
        return (values, jax.nn.one_hot(choice, 4)), log_p[subjects, choice]

    shape = (len(subjects), 4)
    _, log_p = lax.scan(trial, (jnp.full(shape, 0.5), jnp.zeros(shape)), (choices, rewards))
    return -log_p.sum() + 0.5 * jnp.sum(traits**2)


# These five programs run a single loop with a small state.


def carbon_climate(params, emissions, observed):
    """Climate science: fit four carbon pools and a two-layer ocean to weekly temperatures."""
    dt = 1 / 52
    share = jax.nn.softmax(params["share"])

    def week(state, emitted):
        pools, surface, deep = state
        lifetime = params["lifetime"] * jnp.exp(params["saturation"] * surface)
        pools = pools + dt * (share * emitted / 2.12 - pools / lifetime)
        forcing = 5.35 * jnp.log1p(pools.sum() / 278.0)
        uptake = params["exchange"] * (surface - deep)
        surface = surface + dt * (forcing - params["feedback"] * surface - uptake) / 7.3
        return (pools, surface, deep + dt * uptake / 106.0), surface

    _, warming = lax.scan(week, (jnp.zeros(4), 0.0, 0.0), emissions)
    return jnp.mean((warming - observed) ** 2)


def transmon_gate(controls, anharmonicity):
    """Quantum control: measure the error of a NOT gate driven on a four-level transmon."""
    level = jnp.arange(4.0)
    lower = jnp.diag(jnp.sqrt(level[1:]), 1)
    drift = jnp.diag(0.5 * anharmonicity * level * (level - 1))
    dt = 0.01

    def evolve(psi, u):
        drive = u[0] + 1j * u[1]
        generator = -1j * dt * (drift + 0.5 * (drive * lower.T + jnp.conj(drive) * lower))
        term = psi
        for order in range(1, 5):
            term = generator @ term / order
            psi = psi + term
        return psi, jnp.sum(jnp.real(psi[2:] * jnp.conj(psi[2:])))

    psi, leakage = lax.scan(evolve, jnp.eye(4, 2, dtype=complex), controls)
    return 1 - jnp.abs(psi[0, 1] + psi[1, 0]) ** 2 / 4 + leakage.mean()


def yielding_frame(design, ground):
    """Earthquake engineering: shake a one-storey frame whose steel yields and hardens."""
    stiffness, strength, hardening, damping = design
    dt = 0.002

    def step(state, acceleration):
        drift, velocity, plastic, dissipated = state
        drift = drift + dt * velocity
        trial = stiffness * (drift - plastic) - hardening * plastic
        excess = jnp.abs(trial) - strength

        def flow():
            slip = excess / (stiffness + hardening)
            return plastic + slip * jnp.sign(trial), dissipated + strength * slip

        plastic, dissipated = lax.cond(excess > 0, flow, lambda: (plastic, dissipated))
        force = stiffness * (drift - plastic) + damping * velocity
        return (drift, velocity - dt * (force + acceleration), plastic, dissipated), drift

    (_, _, _, dissipated), drifts = lax.scan(step, (0.0, 0.0, 0.0, 0.0), ground)
    return 100 * jnp.max(jnp.abs(drifts)) + dissipated


def ladder_filter(knobs, dry, target):
    """Audio engineering: match a saturating four-pole synthesiser filter to a recording."""

    def sample(state, x):
        stages, envelope = state
        envelope = envelope + knobs["follow"] * (jnp.abs(x) - envelope)
        cutoff = knobs["cutoff"] * 2.0 ** (knobs["sweep"] * envelope)
        g = 1 - jnp.exp(-2 * jnp.pi * cutoff / 44100)
        signal = knobs["drive"] * x - knobs["resonance"] * stages[3]
        updated = []
        for stage in stages:
            signal = stage + g * (jnp.tanh(signal) - jnp.tanh(stage))
            updated.append(signal)
        return (updated, envelope), signal

    _, wet = lax.scan(sample, ([0.0] * 4, 0.0), dry)
    return jnp.sum((wet - target) ** 2) / jnp.sum(target**2)


def satellite_slew(gains, inertia, attitude, disturbance):
    """Aerospace: tune the gains that point a satellite with saturating reaction wheels."""
    kp, kd = gains
    dt = 0.05

    def step(i, state):
        q, omega, wheels, cost = state
        torque = -0.2 * jnp.tanh((kp * q[1:] + kd * omega) / 0.2)
        gyroscopic = jnp.cross(omega, inertia * omega + wheels)
        omega = omega + dt * (torque + disturbance[i] - gyroscopic) / inertia
        rate = jnp.concatenate(
            [-jnp.dot(q[1:], omega)[None], q[0] * omega + jnp.cross(q[1:], omega)]
        )
        q = q + 0.5 * dt * rate
        q = q / jnp.linalg.norm(q)
        return q, omega, wheels - dt * torque, cost + dt * (1 - q[0] ** 2 + 5 * torque @ torque)

    start = (attitude / jnp.linalg.norm(attitude), jnp.zeros(3), jnp.zeros(3), 0.0)
    return lax.fori_loop(0, len(disturbance), step, start)[3]


# These four programs apply stencils.


def motorway_traffic(speed_limits, initial_density, inflow):
    """Transport: total the hours spent on a motorway under the cell transmission model."""
    dx, dt, jam, wave_speed, capacity = 0.1, 2 / 3600, 150.0, 20.0, 2200.0

    def step(density, arriving):
        demand = jnp.minimum(speed_limits * density, capacity)
        supply = jnp.minimum(wave_speed * (jam - density), capacity)
        entering = jnp.minimum(arriving, supply[:1])
        leaving = jnp.minimum(demand[-1:], 1500.0)
        flow = jnp.concatenate([entering, jnp.minimum(demand[:-1], supply[1:]), leaving])
        density = density + dt / dx * (flow[:-1] - flow[1:])
        return density, dx * dt * jnp.sum(density * (1 + (density / jam) ** 2))

    return lax.scan(step, initial_density, inflow)[1].sum()


def glacier_flow(params, bed, initial, surveyed):
    """Glaciology: infer the softness of an ice cap under the shallow ice approximation."""
    dx, dt = 500.0, 0.05
    softness = 2e-5 * jnp.exp(jnp.pad(params["log_softness"], 1, mode="edge"))

    def corners(a):
        return 0.25 * (a[1:, 1:] + a[1:, :-1] + a[:-1, 1:] + a[:-1, :-1])

    def step(thickness, _):
        h = jnp.pad(thickness, 1)
        surface = jnp.pad(bed, 1, mode="edge") + h
        sx, sy = jnp.diff(surface, axis=0) / dx, jnp.diff(surface, axis=1) / dx
        slope2 = (0.5 * (sx[:, 1:] + sx[:, :-1])) ** 2 + (0.5 * (sy[1:] + sy[:-1])) ** 2
        d = corners(softness) * corners(h) ** 5 * slope2
        qx = 0.5 * (d[:, 1:] + d[:, :-1]) * sx[:, 1:-1]
        qy = 0.5 * (d[1:] + d[:-1]) * sy[1:-1]
        balance = jnp.minimum(0.005 * (bed + thickness - params["snow_line"]), 1.0)
        change = (jnp.diff(qx, axis=0) + jnp.diff(qy, axis=1)) / dx + balance
        return jnp.maximum(thickness + dt * change, 0.0), None

    final, _ = lax.scan(step, initial, length=100)
    return jnp.mean((final - surveyed) ** 2)


def phase_field(material, initial):
    """Materials science: coarsen two phases in a periodic cube by the Allen-Cahn equation."""
    kappa, barrier, driving = material

    def step(_, phi):
        laplacian = sum(jnp.roll(phi, s, axis) for axis in range(3) for s in (-1, 1)) - 6 * phi
        return phi + 0.1 * (kappa * laplacian + (1 - phi**2) * (barrier * phi + driving))

    phi = lax.fori_loop(0, 60, step, initial)
    interface = sum((jnp.roll(phi, 1, axis) - phi) ** 2 for axis in range(3))
    return jnp.mean(0.5 * kappa * interface + 0.25 * barrier * (1 - phi**2) ** 2)


def tumour_growth(fields, seeded, scan_image):
    """Oncology: fit maps of proliferation and oxygen uptake to a scan of a growing tumour."""
    proliferation, uptake = fields
    dt = 0.2

    def laplacian(u):
        return u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]

    def step(_, state):
        cells, oxygen = state
        c, o = cells[1:-1, 1:-1], oxygen[1:-1, 1:-1]
        fed = o / (o + 0.3)
        growth = proliferation * fed * c * (1 - c) - 0.03 * (1 - fed) * c
        cells = cells.at[1:-1, 1:-1].add(dt * (0.15 * laplacian(cells) + growth))
        # No cells cross the boundary, where vessels hold the oxygen at its first value.
        cells = cells.at[0].set(cells[1]).at[-1].set(cells[-2])
        cells = cells.at[:, 0].set(cells[:, 1]).at[:, -1].set(cells[:, -2])
        oxygen = oxygen.at[1:-1, 1:-1].set(o + dt * (laplacian(oxygen) - uptake * c * fed))
        return cells, oxygen

    cells, _ = lax.fori_loop(0, 140, step, (seeded, jnp.ones_like(seeded)))
    return jnp.sum((cells - scan_image) ** 2)


# These two programs are recurrent networks.


def character_lstm(weights, text):
    """Linguistics: compute the cross entropy of an LSTM that predicts the next character."""

    def cell(state, characters):
        h, c = state
        joined = jnp.concatenate([weights["embedding"][characters], h], axis=-1)
        i, f, g, o = jnp.split(joined @ weights["gates"] + weights["bias"], 4, axis=-1)
        c = jax.nn.sigmoid(f + 1) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return (h, c), h

    zeros = jnp.zeros((text.shape[1], weights["readout"].shape[0]))
    _, hidden = lax.scan(cell, (zeros, zeros), text[:-1])
    log_p = jax.nn.log_softmax(hidden @ weights["readout"])
    return -jnp.take_along_axis(log_p, text[1:, :, None], axis=-1).mean()


def motor_cortex(synapses, cell_type, cues, muscles):
    """Neuroscience: train 150 excitatory and inhibitory rate neurons to drive muscles."""
    recurrent, incoming, outgoing = synapses
    connectivity = jnp.abs(recurrent) * cell_type

    def step(potential, cue):
        rate = jax.nn.softplus(potential)
        return potential + 0.1 * (connectivity @ rate + incoming @ cue - potential), rate

    _, rates = lax.scan(step, jnp.zeros(len(cell_type)), cues)
    return jnp.mean((rates @ outgoing - muscles) ** 2) + 1e-3 * jnp.mean(rates**2)


# These three programs factorise a matrix or sort in every step.


def robot_arm(torques, lengths, masses, goal):
    """Robotics: steer a planar arm of seven links to a goal through its forward dynamics."""
    dt = 0.004
    link = jnp.arange(len(lengths))
    outboard = jnp.cumsum(masses[::-1])[::-1]
    coupling = outboard[jnp.maximum(link[:, None], link)] * jnp.outer(lengths, lengths)

    def step(state, command):
        angle, speed = state
        relative = angle[:, None] - angle
        mass_matrix = coupling * jnp.cos(relative) + 0.05 * jnp.eye(len(link))
        joint = command - 0.8 * jnp.diff(speed, prepend=0.0)
        force = joint - jnp.append(joint[1:], 0.0) - (coupling * jnp.sin(relative)) @ speed**2
        force -= 9.81 * outboard * lengths * jnp.sin(angle)
        speed = speed + dt * cho_solve((jnp.linalg.cholesky(mass_matrix), True), force)
        return (angle + dt * speed, speed), None

    (angle, speed), _ = lax.scan(step, (jnp.full(len(link), 0.3), jnp.zeros(len(link))), torques)
    tip = jnp.stack([lengths @ jnp.sin(angle), -lengths @ jnp.cos(angle)])
    return jnp.sum((tip - goal) ** 2) + 0.01 * speed @ speed + 1e-3 * jnp.mean(torques**2)


def reaction_network(log_rates, initial, steps, measured):
    """Chemistry: fit stiff kinetics among nine species with a linearly implicit integrator."""
    # Each row is a reaction A + B -> C + D, and the index 9 marks an empty place.
    reactions = np.array(
        [
            [0, 1, 2, 9],
            [2, 9, 0, 1],
            [2, 9, 3, 1],
            [3, 4, 5, 9],
            [5, 9, 3, 4],
            [5, 9, 6, 4],
            [6, 1, 7, 9],
            [7, 9, 6, 1],
            [3, 3, 8, 9],
            [8, 6, 0, 3],
        ]
    )
    stoichiometry = np.einsum("rps,p->sr", np.eye(10, 9)[reactions], [-1, -1, 1, 1])

    def kinetics(c):
        c = jnp.append(c, 1.0)
        return stoichiometry @ (jnp.exp(log_rates) * c[reactions[:, 0]] * c[reactions[:, 1]])

    def step(c, h):
        c = c + jnp.linalg.solve(jnp.eye(9) - h * jax.jacfwd(kinetics)(c), h * kinetics(c))
        return c, c

    _, history = lax.scan(step, initial, steps)
    return jnp.mean((history[::10] - measured) ** 2)


def population_particles(theta, log_counts, seed):
    """Ecology: estimate a Gompertz likelihood by a particle filter with smooth resampling."""
    growth, dependence, process_sd, survey_sd = theta
    n = 211

    def survey(state, observed):
        particles, key = state
        key, noise_key, offset_key = jax.random.split(key, 3)
        noise = process_sd * jax.random.normal(noise_key, (n,))
        particles = jnp.sort(growth + (1 - dependence) * particles + noise)
        log_w = jax.scipy.stats.norm.logpdf(observed, particles, survey_sd)
        w = jax.nn.softmax(log_w)
        cdf = jnp.cumsum(w) - w / 2
        u = (jnp.arange(n) + jax.random.uniform(offset_key)) / n
        right = jnp.clip(jnp.searchsorted(cdf, u), 1, n - 1)
        fraction = jnp.clip((u - cdf[right - 1]) / (cdf[right] - cdf[right - 1]), 0.0, 1.0)
        particles = (1 - fraction) * particles[right - 1] + fraction * particles[right]
        return (particles, key), jax.nn.logsumexp(log_w) - jnp.log(n)

    start = (jnp.full(n, growth / dependence), jax.random.PRNGKey(seed))
    return -lax.scan(survey, start, log_counts)[1].sum()


def _bump(rows, columns, width):
    """Return a Gaussian bump of height one in the middle of a grid."""
    x, y = np.meshgrid(np.linspace(-1, 1, columns), np.linspace(-1, 1, rows))
    return np.exp(-(x**2 + y**2) / width**2)


def _scalars(**values):
    """Return the keyword arguments as a dict of NumPy arrays."""
    return {name: np.array(value) for name, value in values.items()}


ARGUMENTS = {
    battery_cells: lambda r: (
        {
            "capacity": r.uniform(2.7, 3.1, 53),
            "r0": r.uniform(0.02, 0.04, 53),
            "r": r.uniform(0.01, 0.02, (53, 2)),
            "tau": r.uniform([8, 100], [20, 300], (53, 2)),
        },
        np.repeat(r.uniform(0, 6, 45), 20),
        np.linspace(4.0, 3.5, 900) + r.normal(0, 0.01, (53, 900)),
    ),
    crop_yield: lambda r: (
        np.array([2.8, 0.55, 0.02, 2.0, 1400.0, 0.003]),
        6 + 14 * np.sin(np.linspace(0, 2.2, 190))[:, None] + r.normal(0, 3, (190, 617)),
        r.uniform(6, 22, (190, 617)),
        r.normal(8, 1, 617),
    ),
    radial_velocity: lambda r: (
        _scalars(
            period=111.4, periastron=17.0, eccentricity=0.8, omega=1.1, amplitude=45.0, jitter=3.0
        ),
        np.sort(r.uniform(0, 1500, 6133)),
        r.normal(0, 20, 6133),
        r.uniform(2, 6, 6133),
    ),
    mri_pulse: lambda r: (
        np.sinc(np.linspace(-3, 3, 300))[:, None] * [2.5, 0.0] + r.normal(0, 0.05, (300, 2)),
        r.uniform(-15, 15, 173),
        r.uniform(0.85, 1.15, 173),
    ),
    household_savings: lambda r: (
        np.array([0.95, 0.12, 0.08, 1.2, 0.01]),
        r.lognormal(0.5, 0.6, 739),
        np.array(r.integers(2**31)),
    ),
    bandit_learning: lambda r: (
        r.normal(0, 0.7, (87, 5)),
        r.integers(0, 4, (360, 87)),
        r.uniform(0, 1, (360, 87)),
    ),
    carbon_climate: lambda r: (
        _scalars(
            share=np.log([0.217, 0.224, 0.282, 0.277]),
            lifetime=[1e4, 120.0, 15.0, 2.0],
            saturation=0.2,
            exchange=0.73,
            feedback=1.2,
        ),
        np.geomspace(0.05, 11, 14300) * r.uniform(0.9, 1.1, 14300),
        np.geomspace(0.01, 1.2, 14300) + r.normal(0, 0.1, 14300),
    ),
    transmon_gate: lambda r: (
        np.hanning(2000)[:, None] * [0.25, 0.02] + r.normal(0, 0.02, (2000, 2)),
        np.array(-1.9),
    ),
    yielding_frame: lambda r: (
        np.array([80.0, 1.2, 8.0, 0.9]),
        np.convolve(r.normal(0, 0.7, 15000), np.hanning(60), "same") * np.hanning(15000),
    ),
    ladder_filter: lambda r: (
        _scalars(cutoff=900.0, resonance=1.8, drive=1.5, follow=0.005, sweep=1.2),
        2 * (np.arange(3300) * 110 / 44100 % 1) - 1 + r.normal(0, 0.02, 3300),
        -0.4 * np.sin(2 * np.pi * np.arange(3300) * 110 / 44100) + r.normal(0, 0.02, 3300),
    ),
    satellite_slew: lambda r: (
        (r.uniform(0.3, 0.5, 3), r.uniform(2, 3, 3)),
        np.array([12.0, 15.0, 9.0]),
        np.array([0.7, 0.4, -0.5, 0.3]),
        r.normal(0, 0.005, (3000, 3)),
    ),
    motorway_traffic: lambda r: (
        r.uniform(80, 120, 240),
        r.uniform(10, 45, 240),
        np.repeat(r.uniform(1200, 2100, 30), 60),
    ),
    glacier_flow: lambda r: (
        {"log_softness": r.normal(0, 0.2, (56, 72)), "snow_line": np.array(1500.0)},
        1000 + 700 * _bump(56, 72, 0.8) + r.normal(0, 2, (56, 72)),
        np.maximum(300 * _bump(56, 72, 0.6) - 40, 0),
        np.maximum(280 * _bump(56, 72, 0.62) - 40, 0),
    ),
    phase_field: lambda r: (np.array([0.8, 1.0, 0.02]), r.uniform(-0.8, 0.8, (22, 22, 22))),
    tumour_growth: lambda r: (
        (r.uniform(0.2, 0.4, (48, 48)), r.uniform(0.03, 0.08, (48, 48))),
        0.5 * _bump(50, 50, 0.15),
        0.9 * _bump(50, 50, 0.5),
    ),
    character_lstm: lambda r: (
        {
            "embedding": r.normal(0, 0.5, (43, 16)),
            "gates": r.normal(0, 0.12, (64, 192)),
            "bias": np.zeros(192),
            "readout": r.normal(0, 0.15, (48, 43)),
        },
        r.integers(0, 43, (121, 12)),
    ),
    motor_cortex: lambda r: (
        (r.normal(0, 0.025, (150, 150)), r.normal(0, 0.5, (150, 5)), r.normal(0, 0.08, (150, 6))),
        np.where(np.arange(150) < 120, 1.0, -4.5),
        np.repeat(r.normal(0, 1, (10, 5)), 50, axis=0),
        np.sin(np.outer(np.linspace(0, 5, 500), r.uniform(1, 6, 6))),
    ),
    robot_arm: lambda r: (
        np.repeat(r.normal(0, 1, (20, 7)), 30, axis=0),
        r.uniform(0.15, 0.3, 7),
        r.uniform(0.5, 1.5, 7),
        np.array([0.8, -0.9]),
    ),
    reaction_network: lambda r: (
        np.log([200.0, 50.0, 8.0, 90.0, 20.0, 3.0, 15.0, 4.0, 0.5, 0.8]) + r.normal(0, 0.1, 10),
        np.array([1.0, 0.1, 0.0, 0.0, 0.2, 0.0, 0.0, 0.0, 0.0]),
        np.geomspace(1e-4, 0.1, 600),
        r.uniform(0, 0.3, (60, 9)),
    ),
    population_particles: lambda r: (
        np.array([1.5, 0.3, 0.2, 0.3]),
        5
        + np.convolve(r.normal(0, 0.15, 120), 0.7 ** np.arange(8), "same")
        + r.normal(0, 0.2, 120),
        np.array(r.integers(2**31)),
    ),
}
