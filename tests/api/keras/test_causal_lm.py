import re

import jax.numpy as jnp
import keras
import numpy as np
import pandas
import pytest

import tpu_tune
from tests.support import models, presets, reference, runs
from tests.support.cases import long, slow
from tpu_tune.model.layers.rope import Rope
from tpu_tune.ops.sequence_layout import SequenceLayout

IDS = np.random.default_rng(0).integers(0, models.VOCAB, (2, 20))


@pytest.mark.parametrize(
    ("config", "mesh"),
    [(models.LLAMA, "fsdp=2,model=4"), (models.GEMMA, "model=8"), (models.MISTRAL, "fsdp=8")],
    ids=["llama", "gemma", "mistral"],
)
def test_logits_match_the_reference(tmp_path, config, mesh):
    model = tpu_tune.load(models.write_model(tmp_path, config), mesh=mesh)
    expected = [reference.logits(*reference.read_model(tmp_path), ids) for ids in IDS]
    np.testing.assert_allclose(model(IDS), expected, atol=1e-4)


def test_it_is_a_keras_model_with_keras_hub_names_and_axes(gemma):
    model = tpu_tune.load(gemma, mesh="fsdp=2", simulate=2)
    assert isinstance(model, keras.Model)
    assert {path: array.shape for path, array in runs.weights(model).items() if "norm" not in path} == {
        "token_embedding/embeddings": (301, 72),
        "decoder_block/attention/query/kernel": (2, 9, 72, 8),
        "decoder_block/attention/key/kernel": (2, 3, 72, 8),
        "decoder_block/attention/value/kernel": (2, 3, 72, 8),
        "decoder_block/attention/attention_output/kernel": (2, 9, 8, 72),
        "decoder_block/ffw_gating/kernel": (2, 72, 64),
        "decoder_block/ffw_gating_2/kernel": (2, 72, 64),
        "decoder_block/ffw_linear/kernel": (2, 64, 72),
    }
    np.testing.assert_allclose(model.predict(IDS, verbose=0), model(IDS), atol=1e-5)
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    history = model.fit(IDS, IDS[:, ::-1], epochs=3, verbose=0).history["loss"]
    assert history[-1] < history[0]


def test_assigned_weights_stay_sharded(llama):
    variable = tpu_tune.load(llama, mesh="fsdp=8").weights[0]
    variable.assign(np.zeros(variable.shape, "f"))
    assert variable.value.addressable_shards[0].data.shape == (301, 6)


def test_a_packed_example_does_not_see_its_neighbours(llama):
    model = tpu_tune.load(llama, simulate=1)
    tokens = np.stack([IDS[0], IDS[0]])
    tokens[1, 6:13] = IDS[1, 6:13]
    segments = np.repeat([[1, 2, 3]] * 2, [6, 7, 7], axis=1)
    positions = np.array([[*range(6), *range(7), *range(7)]] * 2)
    logits = np.array(model({"token_ids": tokens, "positions": positions, "segment_ids": segments}))
    np.testing.assert_array_equal(logits[0, segments[0] != 2], logits[1, segments[0] != 2])
    assert np.abs(logits[0, 6:13] - logits[1, 6:13]).max() > 0.1
    np.testing.assert_allclose(
        logits[0, 13:], reference.logits(*reference.read_model(llama), IDS[0, 13:]), atol=1e-4
    )


def test_rotary_positions_are_never_bfloat16(llama):
    cos = Rope(500.0).rotation(SequenceLayout(jnp.array([[4097, 4098]]), jnp.ones((1, 2))), 8).cos
    np.testing.assert_allclose(cos[0, 0, :, 0], np.cos([4097, 4098]), atol=1e-5)
    # Attention depends on distances alone, and bfloat16 would round all these positions to a few values.
    model = tpu_tune.load(llama, dtype="bfloat16", simulate=1)
    near, far = (model({"token_ids": IDS, "positions": np.arange(20)[None] + start}) for start in (0, 8000))
    assert np.abs(near - far).mean() < 0.05 * np.abs(near).mean()


@pytest.fixture(scope="module")
def lm(llama):
    """For tests that leave it as it is."""
    return tpu_tune.load(llama, simulate=1)


def test_padding_on_either_side_changes_no_real_tokens_logits(lm, llama):
    mask = np.stack([np.arange(20) < 15, np.arange(20) >= 4])
    logits = lm({"token_ids": IDS, "padding_mask": mask})
    for row, ids, real in zip(logits, IDS, mask, strict=True):
        expected = reference.logits(*reference.read_model(llama), ids[real])
        np.testing.assert_allclose(row[real], expected, atol=1e-4)


@pytest.mark.parametrize("case", [slow("gemma"), long("gemma2"), long("mixtral")])
def test_its_layers_give_what_keras_hubs_give(tmp_path, case):
    theirs = presets.save(tmp_path, case)
    ours, mask = tpu_tune.load(tmp_path, simulate=1).backbone, np.ones_like(IDS)
    x = np.asarray(theirs.token_embedding(IDS))
    np.testing.assert_allclose(ours.token_embedding(IDS), x, atol=1e-6)
    block, their_block = ours.get_layer("decoder_block_1"), theirs.transformer_layers[1]
    np.testing.assert_allclose(block(x, padding_mask=mask), their_block(x), atol=1e-4)
    np.testing.assert_allclose(ours.layer_norm(x), theirs.layer_norm(x), atol=1e-4)
    if case == "gemma":
        np.testing.assert_array_equal(ours.count_params(), theirs.count_params())
        rows = {weight.path: weight.numpy() for weight in block.weights}
        for weight in their_block.weights:
            np.testing.assert_array_equal(rows.pop(weight.path), weight.numpy())
        assert not rows


def test_the_backbone_and_the_embedding_make_the_logits_and_share_the_weights(lm):
    hidden = lm.backbone(IDS)
    assert hidden.shape == (2, 20, 48)
    np.testing.assert_allclose(lm.backbone.token_embedding(hidden, reverse=True), lm(IDS), atol=1e-6)
    assert list(map(id, lm.weights)) == list(map(id, lm.backbone.weights))
    assert {id(variable) for variable in lm.variables} == set(map(id, lm.weights))


@pytest.mark.slow
def test_score_gives_each_targets_loss_and_shows_each_layers_output(lm, llama):
    logits = np.stack([reference.logits(*reference.read_model(llama), ids) for ids in IDS])
    targets = np.roll(IDS, -1, axis=1)
    expected = -np.take_along_axis(reference.log_softmax(logits), targets[..., None], -1)[..., 0]
    np.testing.assert_allclose(lm.score(IDS, scoring_mode="loss", target_ids=targets), expected, atol=1e-4)
    seen = []
    intercepted = lm.score(IDS, layer_intercept_fn=lambda x, index: seen.append(index) or x)
    np.testing.assert_allclose(intercepted, logits, atol=1e-4)
    assert seen == [-1, 0, 1]
    with pytest.raises(tpu_tune.UserError, match="go together"):
        lm.score(IDS, scoring_mode="loss")


def test_a_table_of_prompts_is_read_by_its_rows_and_not_by_its_column_names(lm):
    questions = ["Who?", "What is 2 and 2?", "Why not?"]
    table = pandas.DataFrame({"id": [1, 2, 3], "question": questions, "answer": ["I", "4", "So"]})
    expected = lm.generate(questions[:2], max_new_tokens=4)
    assert expected[0] != expected[1]
    assert lm.generate(table[:2], max_new_tokens=4) == expected
    renamed = table[:2].rename(columns={"question": "body"})
    assert lm.generate(renamed, max_new_tokens=4, prompt_column="body") == expected
    with pytest.raises(tpu_tune.UserError, match=r"prompts\[0\].*Name one with --prompt-column"):
        lm.generate(renamed)


def test_max_length_counts_each_prompt_and_the_result_starts_with_it(lm, llama):
    prompts, tokenizer = ["Hi", "Hello you"], lm.preprocessor.tokenizer
    rows = [[models.START, *ids] for ids in tokenizer(prompts)]
    new = [reference.greedy(*reference.read_model(llama), ids, 12 - len(ids)) for ids in rows]
    expected = tokenizer.detokenize(new)
    assert lm.generate(prompts, 12, stop_token_ids=None, strip_prompt=True) == expected
    assert lm.generate(prompts, 12, None) == [a + b for a, b in zip(prompts, expected, strict=True)]
    with pytest.raises(tpu_tune.UserError, match="has 10 tokens, and max_length=10 counts them too"):
        lm.generate(prompts, max_length=10)
    with pytest.raises(tpu_tune.UserError, match="not both"):
        lm.generate(prompts, max_length=12, max_new_tokens=3)


def test_the_preprocessor_gives_what_keras_hubs_gives(tmp_path):
    theirs = presets.causal_lm("gemma")
    theirs.save_to_preset(str(tmp_path))
    ours, texts = tpu_tune.load(tmp_path, simulate=1).preprocessor, ["The fox.", presets.TEXT[1]]
    ours.sequence_length = theirs.preprocessor.sequence_length = 12
    for method in ("__call__", "generate_preprocess"):
        pair = (getattr(one, method)(texts) for one in (ours, theirs.preprocessor))
        for a, b in zip(*map(keras.tree.flatten, pair), strict=True):
            np.testing.assert_array_equal(a, b)
    assert ours.generate_postprocess(ours.generate_preprocess(texts, 64)) == texts
    for name in ("start_token_id", "end_token_id", "pad_token_id"):
        assert getattr(ours.tokenizer, name) == getattr(theirs.preprocessor.tokenizer, name)


def test_lora_has_keras_hubs_defaults_and_the_summary_counts_it(llama):
    model, lines = tpu_tune.load(llama, mesh="fsdp=4,model=2"), []
    kernels = runs.weights(model)
    model.backbone.enable_lora(4)
    assert model.snapshot()[1].lora.scale == 1
    shards = {v.path: v.value.addressable_shards[0].data.shape for v in model.trainable_variables}
    assert shards == {
        "decoder_block/attention/query/lora_a": (2, 12, 4),
        "decoder_block/attention/query/lora_b": (2, 4, 4, 8),
        "decoder_block/attention/value/lora_a": (2, 12, 4),
        "decoder_block/attention/value/lora_b": (2, 4, 1, 8),
    }
    assert all(runs.weights(model)[path] is array for path, array in kernels.items())
    model.trainable = False
    model.trainable = True
    model.summary(print_fn=lines.append)
    assert f"Trainable params: {2 * 4 * (48 + 64 + 48 + 16):,}" in lines[0]
    assert re.search(r"query/kernel +2 × 8 × 48 × 8 +float32 +model\+fsdp +no", lines[0])
    with pytest.raises(tpu_tune.UserError, match="has adapters of rank 4 already"):
        model.backbone.enable_lora(8)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda lm: lm.quantize("int8"), r"load\(name, quantize='int8'\)"),
        (lambda lm: lm.backbone.quantize("int4"), r"load\(name, quantize='int8'\)"),
        (lambda lm: lm.export("out"), r"tpu_tune\.export"),
        (lambda lm: lm.save_to_preset("out"), "format='keras-hub'"),
        (lambda lm: lm.backbone.save_lora_weights("a.lora.h5"), "format='peft'"),
        (lambda lm: lm.backbone.enable_lora(4, ["qurey"]), "Did you mean 'query'"),
        (lambda lm: lm.backbone.enable_lora(0), "rank of 1 or more"),
        (lambda lm: lm.compile(sampler="beam"), "give generate a temperature"),
        (lambda lm: setattr(lm.preprocessor, "sequence_length", 0), "Bad value 0"),
        (lambda lm: setattr(lm.preprocessor, "add_end_token", False), "only its sequence_length"),
        (lambda lm: lm({"input_ids": IDS}), "Give token_ids"),
    ],
)
def test_what_it_lacks_is_refused_with_our_way(lm, mistake, message):
    with pytest.raises((tpu_tune.UserError, AttributeError), match=message):
        mistake(lm)
