"""Gemma 4. The text tower is tuned, and the vision and audio towers are carried to the export."""

from tpu_tune.families.common.family import Family, HfIds
from tpu_tune.families.gemma4 import hf_form, preset_form, sizes

_HF_SIZES = {"2b": "E2B", "4b": "E4B", "26b_a4b": "26B-A4B", "31b": "31B"}
"""By the size in a preset's name."""

FAMILY = Family(
    hf=hf_form.FORMS,
    keras_hub=(preset_form.FORM,),
    known_sizes=sizes.KNOWN,
    hf_ids=tuple(
        HfIds(f"gemma4_{{instruct}}{size}", f"google/gemma-4-{hf_size}", "", "-it")
        for size, hf_size in _HF_SIZES.items()
    ),
)
