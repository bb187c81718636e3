"""Starts the devices and compiles the kernels, in a process that may crash or hang: `devices` or `kernels`.

The last line that it prints is a JSON object.
"""

import functools
import json
import sys
from typing import Any

from tpu_tune.errors import UserError


def _devices() -> dict[str, Any]:
    from tpu_tune.sharding import tpu_host
    from tpu_tune.sharding.devices import find_devices

    if tpu_host.chips() and tpu_host.has_other_hosts():  # They would start only on all hosts at once.
        return {"found": f"{tpu_host.chips()} TPU chips of a slice of several hosts, not started"}
    devices = find_devices()
    return {"found": f"{len(devices)} × {devices[0].device_kind}", "kind": devices[0].device_kind}


def _kernels(device_kind: str) -> dict[str, Any]:
    import jax
    import jax.numpy as jnp

    from tpu_tune.cost.hardware import chip_of, parse_slice
    from tpu_tune.cost.tuning import has_kernels
    from tpu_tune.ops import grouped, splash
    from tpu_tune.planning.compiler import absent_devices

    chip = chip_of(device_kind)
    device = absent_devices(parse_slice(chip.name if chip else "v5e"))[0]
    if not has_kernels(device.device_kind):
        return {"found": f"the {device.device_kind} uses none"}

    def both(x: jax.Array, segments: jax.Array, bank: jax.Array, sizes: jax.Array) -> jax.Array:
        attend = functools.partial(
            splash.attention, window=None, device_kind=device.device_kind, saved_as="a"
        )
        rows = attend(x, x, x, segments).reshape(-1, 128)
        return grouped.grouped_matmul(rows, [bank], grouped.Groups(sizes), grouped.Grouping(device, 512))[
            0
        ].sum()

    shapes = (
        ((1, 2, 256, 128), jnp.bfloat16),
        ((1, 256), jnp.int32),
        ((2, 128, 128), jnp.bfloat16),
        ((2,), jnp.int32),
    )
    on_device = jax.sharding.SingleDeviceSharding(device)
    jax.jit(jax.grad(both, (0, 2))).lower(
        *(jax.ShapeDtypeStruct(*s, sharding=on_device) for s in shapes)
    ).compile()
    return {"found": f"Splash attention and Megablox compile for the {device.device_kind}"}


if __name__ == "__main__":
    try:
        answer = _devices() if sys.argv[1] == "devices" else _kernels(sys.argv[2])
    except UserError as error:
        answer = {"problem": str(error)}
    print(f"\n{json.dumps(answer)}")
