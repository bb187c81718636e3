"""What training minimizes. Each objective is one file, and one line in the list below."""

from tpu_tune.objectives.base import Objective
from tpu_tune.objectives.sft import SFT

OBJECTIVES: dict[str, type[Objective]] = {
    "sft": SFT,
}

DEFAULT_OBJECTIVE = "sft"
