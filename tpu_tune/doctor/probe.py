"""Starts the devices and compiles the kernels, in a process that may crash or hang: `devices` or `kernels`.

The last line that it prints is a JSON object.
"""

import json
import sys
from typing import Any

from tpu_tune.errors import UserError


def devices_here() -> dict[str, Any]:
    from tpu_tune.doctor.programs import try_options
    from tpu_tune.sharding import tpu_host
    from tpu_tune.sharding.devices import find_devices, find_target

    if tpu_host.chips() and tpu_host.has_other_hosts():  # They would start only on all hosts at once.
        return {"found": f"{tpu_host.chips()} TPU chips of a slice of several hosts, not started"}
    devices = find_devices()
    target = find_target(devices)
    answer: dict[str, Any] = {"found": str(target), "kind": target.device_kind}
    # A real chip may refuse options that the compiler accepts without one.
    if target.is_tpu:
        answer["warning"] = try_options(devices, target)
    return answer


def kernels_for(device_kind: str) -> dict[str, Any]:
    from tpu_tune.doctor.programs import try_kernels
    from tpu_tune.ops.tuning import has_kernels
    from tpu_tune.planning.compiler import absent_devices
    from tpu_tune.sharding.hardware import chip_of, parse_slice
    from tpu_tune.sharding.target import Target

    chip = chip_of(device_kind)
    devices = absent_devices(parse_slice(chip.name if chip else "v5e"))
    target = Target.of_devices(devices)
    if not has_kernels(target.device_kind):
        return {"found": f"the {target.device_kind} uses none"}
    return {
        "found": f"Splash attention and Megablox compile for the {target.device_kind}",
        "warning": try_kernels(devices[0], target),
    }


if __name__ == "__main__":
    try:
        answer = devices_here() if sys.argv[1] == "devices" else kernels_for(sys.argv[2])
    except UserError as error:
        answer = {"problem": str(error)}
    print(f"\n{json.dumps(answer)}")
