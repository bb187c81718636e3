"""Qwen3.5, and the later releases of its type. Three layers of four have a gated delta rule for a mixer.

The text model is tuned. The vision tower and the layer for multi-token prediction are carried to the export.
"""

from tpu_tune.families.common.family import Family, HfIds
from tpu_tune.families.qwen3_5 import hf_form, preset_form, sizes

_HF_IDS = tuple(
    HfIds(f"qwen3_{release}_{{instruct}}{size}{ending}", f"Qwen/Qwen3.{release}-{hf_size}{hf_ending}", "", "")
    for release in (5, 6, 8)
    for size, hf_size in {"{size}b": "{size}B", "moe_35b_a3b": "35B-A3B"}.items()
    for ending, hf_ending in {"": "", "_base": "-Base"}.items()
)

FAMILY = Family(hf=hf_form.FORMS, keras_hub=preset_form.FORMS, known_sizes=sizes.KNOWN, hf_ids=_HF_IDS)
