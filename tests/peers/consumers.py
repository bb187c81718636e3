"""Loads exports as their users would: `python -m tests.peers.consumers IDS.npy FORMAT=FOLDER...`.

Beside each folder it writes the logits, and the ids of the probes if the export has a tokenizer.
"""

import json
import os
import re
import sys
from pathlib import Path

os.environ["KERAS_BACKEND"] = "jax"

import numpy as np

from tests.support import presets


def in_transformers(kind, folder, ids):
    import peft
    import torch
    import transformers

    card = (Path(folder) / "README.md").read_text()  # It says which class loads the export.
    library = peft if kind == "peft" else transformers
    auto_class = getattr(library, re.search(r"\.(Auto\w+)\.from_pretrained", card)[1])
    if kind == "peft":
        model = auto_class.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
        assert (
            peft.get_peft_model_state_dict(model, save_embedding_layers=False).keys()
            == peft.load_peft_weights(folder).keys()
        )
    else:
        model, report = auto_class.from_pretrained(
            folder, attn_implementation="eager", output_loading_info=True
        )
        assert not any(report.values()), report
        assert model.dtype == torch.float32
    with torch.no_grad():
        logits = model(input_ids=torch.tensor(ids)).logits.numpy()
    return logits, transformers.AutoTokenizer.from_pretrained(folder)(
        presets.TEXT[:2], add_special_tokens=False
    ).input_ids


def in_keras_hub(kind, folder, ids):
    import keras_hub

    # The preprocessors of Gemma 3 and 4 need TensorFlow.
    backbone = json.loads((Path(folder) / "config.json").read_text())["class_name"]
    extra = {"preprocessor": None} if backbone in ("Gemma3Backbone", "Gemma4Backbone") else {}
    task = re.search(r"keras_hub\.models\.(\w+)", (Path(folder) / "README.md").read_text())[1]
    model = getattr(keras_hub.models, task).from_preset(folder, **extra)
    tokenizer = keras_hub.tokenizers.Tokenizer.from_preset(folder) if extra else model.preprocessor.tokenizer
    return presets.logits(model.backbone, ids), [
        [int(i) for i in tokenizer(text)] for text in presets.TEXT[:2]
    ]


if __name__ == "__main__":
    for kind, folder in (argument.split("=", 1) for argument in sys.argv[2:]):
        print(folder, flush=True)
        logits, tokens = (in_keras_hub if kind == "keras-hub" else in_transformers)(
            kind, folder, np.load(sys.argv[1])
        )
        np.save(f"{folder}.npy", logits)
        Path(f"{folder}.json").write_text(json.dumps(tokens))
