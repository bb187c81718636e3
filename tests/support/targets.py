from tpu_tune.sharding.hardware import parse_slice
from tpu_tune.sharding.target import Target

CPU = Target("cpu", "cpu")
SIMULATED_V5E = Target.of_slice(parse_slice("v5e-8"), simulated=True)
