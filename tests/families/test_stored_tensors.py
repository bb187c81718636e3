import dataclasses

from tests.support.models import LLAMA
from tpu_tune.families import recognize


def test_two_stacks_of_one_name_keep_to_their_own_layers():
    family, model, _ = recognize(LLAMA, "model")
    usual = model.layers[0]
    narrow = dataclasses.replace(usual, mlp=dataclasses.replace(usual.mlp, width=10))
    storage = family.storage(dataclasses.replace(model, layers=(usual, narrow, usual)))
    found = [
        (stored.parts[0].path, stored.names(layer), stored.shape)
        for stored in storage
        if stored.pattern.endswith(("up_proj.weight", "lm_head.weight"))
        for layer in stored.layers
    ]
    assert found == [
        ("token_embedding/reverse_embeddings", ["lm_head.weight"], (301, 48)),
        ("decoder_block/ffw_gating_2/kernel", ["model.layers.0.mlp.up_proj.weight"], (64, 48)),
        ("decoder_block/ffw_gating_2/kernel", ["model.layers.2.mlp.up_proj.weight"], (64, 48)),
        ("decoder_block_b/ffw_gating_2/kernel", ["model.layers.1.mlp.up_proj.weight"], (10, 48)),
    ]
