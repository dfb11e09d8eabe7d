"""Has XLA compile the gallery for an H100, with no card, and prints what each executable holds.

It needs jax-cuda13-pjrt and jax-cuda13-plugin of JAX's own release, and JAX_PLATFORMS=cpu.
"""

import json
import sys

import jax
from jax.experimental import topologies

import workbench as wb
from workbench.compiler.backends.cpu.loading import TARGET_PREFIX
from workbench.compiler.cost import target
from workbench.experiments.self_test import Check, as_batch
from workbench.gallery import EXAMPLES

#: These are also compiled as batches, with kernels of our own.
BATCHES = "dosing", "epidemic", "garch", "kalman"
CARD = {
    "threads_per_block_limit": 1024,
    "threads_per_warp": 32,
    "threads_per_core_limit": 2048,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "memory_bandwidth": 3352 * 10**9,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 79 * 2**30,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "cuda_compute_capability": "{major: 9}",
}


def sharding():
    fields = " ".join(f"{name}: {value}" for name, value in CARD.items())
    description = (
        f'gpu_device_info {{{fields}}} platform_name: "CUDA" device_description_str: "H100" '
        "dnn_version_info {major: 9 minor: 12} runtime_version {major: 13}"
    )
    found = topologies.get_topology_desc(
        "h100", "cuda", target_config=description, topology="1x1x1"
    )
    return jax.sharding.SingleDeviceSharding(found.devices[0])


def compiled(f, args, there, **decisions):
    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=there), args)
    with target.assuming(target.accelerator("gpu")):
        gradient = wb.value_and_grad(f, config=wb.Config(strict=True, decisions=decisions))
        text = jax.jit(gradient).trace(*types).lower().compile().as_text()
    counted = {"ours": f'"{TARGET_PREFIX}', "loops": " while(", "conditionals": " conditional("}
    return {name: text.count(words) for name, words in counted.items()}


def main(names):
    there, found = sharding(), {}
    for name in names:
        size = next(iter(EXAMPLES[name].sizes))
        found[name] = {"default": compiled(*EXAMPLES[name].at(size), there)}
        if name in BATCHES:
            found[name]["kernels"] = compiled(
                *as_batch(Check(name, size, 4096)), there, kernel=True
            )
    print(json.dumps(found))


if __name__ == "__main__":
    main(sys.argv[1:] or EXAMPLES)
