"""`compile`, `fit` and `evaluate`, against `finetune`, the NumPy reference and Keras's own arithmetic."""

import contextlib
import dataclasses

import jax
import keras
import numpy as np
import pandas
import pytest

import tpu_tune
from tests.support import models, reference, runs
from tests.support.cases import long, slow
from tests.support.lowered import work_of
from tpu_tune.api.keras import batches
from tpu_tune.api.keras.step_choices import StepChoices
from tpu_tune.sharding.hardware import parse_slice
from tpu_tune.sharding.target import Target

ROWS = models.random_examples(40)
IDS = np.random.default_rng(0).integers(0, models.VOCAB, (8, 12))
LOGITS_LOSS = keras.losses.SparseCategoricalCrossentropy


def with_lora(folder, **settings):
    lm = tpu_tune.load(folder, **(settings or {"simulate": 1}))
    lm.backbone.enable_lora(4)
    lm.preprocessor.sequence_length = 32
    return lm


def losses_of(lm, data, **keywords):
    """Each step's."""
    fit = lm.fit(data, batch_size=8, steps_per_epoch=1, verbose=0, **keywords)
    return fit.history["loss"]


@pytest.mark.parametrize(
    ("method", "devices"),
    [
        slow("lora", {"simulate": 1}),
        long("full", {"mesh": "fsdp=4,model=2"}),
        long("lora", {"quantize": "int4"}),
    ],
    ids=["lora", "full", "qlora"],
)
def test_fit_takes_the_steps_that_finetune_takes(llama, tmp_path, method, devices):
    lora = {"lora_rank": 4, "lora_alpha": 4, "lora_targets": "query,value"} if method == "lora" else {}
    plain = {"schedule": "constant", "warmup_steps": 0, "weight_decay": 0, "max_grad_norm": 0}
    settings = {"simulate": None, "method": method, "steps": 5, "learning_rate": 3e-3} | devices
    run = runs.train(llama, ROWS, tmp_path / "run", **settings, **lora, **plain)
    lm = with_lora(llama, **devices) if lora else tpu_tune.load(llama, **devices)
    lm.compile(keras.optimizers.Adam(3e-3, epsilon=1e-9))
    np.testing.assert_allclose(losses_of(lm, ROWS, epochs=5, seq_len=32), runs.losses(run), atol=2e-3)
    assert lm.train_function._jitted._cache_size() == 1


@pytest.mark.parametrize("kind", [slow("microbatches"), long("dora-with-dropout")])
def test_microbatches_add_up_to_the_whole_batch(llama, tmp_path, monkeypatch, kind):
    def one_step(microbatches):
        lm = with_lora(llama) if kind == "microbatches" else tpu_tune.load(tmp_path / "run", simulate=1)
        choices = StepChoices(lm.execution, microbatches)
        monkeypatch.setattr(lm.backbone, "step_choices", lambda *_, **__: choices)
        lm.compile(keras.optimizers.SGD(1.0))
        logs = lm.fit(ROWS, batch_size=8, seq_len=32, steps_per_epoch=1, verbose=0).history
        return logs, [variable.numpy() for variable in lm.trainable_variables], lm

    if kind != "microbatches":
        runs.train(llama, ROWS, tmp_path / "run", steps=3, use_dora=True, lora_dropout=0.5)
    (*whole, _), (*in_parts, lm) = one_step(1), one_step(4)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), whole, in_parts)
    assert np.any(in_parts[1][1])
    if kind != "microbatches":
        lm.optimizer.learning_rate = 0.0
        assert losses_of(lm, ROWS, seq_len=32) != losses_of(lm, ROWS, seq_len=32)


def test_evaluation_counts_each_trained_token_once_and_builds_no_optimizer(llama):
    lm, stored = tpu_tune.load(llama, simulate=1), reference.read_model(llama)
    rows = [dict(row) for row in ROWS[:21]]
    for row in rows[:9]:  # Their last target is the likeliest token.
        row["input_ids"] = [*row["input_ids"], *reference.greedy(*stored, row["input_ids"], 1)]
        row["labels"] = [*row["labels"], row["input_ids"][-1]]
    loss, tokens = reference.mean_loss(*stored, rows)
    hits = sum(
        np.sum(reference.logits(*stored, row["input_ids"]).argmax(-1)[:-1] == row["labels"][1:])
        for row in rows
    )
    assert hits >= 9
    lm.compile(metrics=["accuracy"])
    scores = lm.evaluate(rows, batch_size=8, seq_len=32, verbose=0, return_dict=True)
    assert scores == pytest.approx({"loss": loss, "accuracy": hits / tokens}, abs=1e-5)
    assert not lm.optimizer.built

    top_1 = keras.metrics.SparseTopKCategoricalAccuracy(k=1, name="top")
    lm.compile(loss=lambda y, logits: 2 * LOGITS_LOSS(True, reduction=None)(y, logits), metrics=[top_1])
    scores = lm.evaluate(rows, batch_size=8, seq_len=32, verbose=0, return_dict=True)
    assert scores == pytest.approx({"loss": 2 * loss, "top": hits / tokens}, abs=1e-4)


@pytest.mark.parametrize(
    "reduction", [slow("sum_over_batch_size"), long("sum"), long("mean_with_sample_weight")]
)
def test_token_ids_and_sample_weights_count_as_keras_counts_them(llama, reduction):
    lm, loss = tpu_tune.load(llama, simulate=1), LOGITS_LOSS(from_logits=True, reduction=reduction)
    logits = np.stack([reference.logits(*reference.read_model(llama), ids) for ids in IDS]).astype("f")
    targets = np.where(IDS % 2, logits.argmax(-1), IDS)
    weights = np.random.default_rng(1).integers(0, 3, IDS.shape).astype("f")
    lm.compile(loss=loss, metrics=["accuracy"], weighted_metrics=["sparse_categorical_accuracy"])
    hits = targets == logits.argmax(-1)
    expected = [loss(targets, logits, weights), hits.mean(), np.average(hits, weights=weights)]
    np.testing.assert_allclose(
        lm.evaluate(IDS, targets, sample_weight=weights, verbose=0), expected, rtol=1e-5
    )


def test_the_step_lowers_for_a_tpu_with_splash_and_without_whole_logits(tmp_path):
    config = models.GEMMA | {"head_dim": 128, "vocab_size": 2**15 + 8}
    lm = with_lora(models.write_model(tmp_path, config), mesh="fsdp=8", dtype="bfloat16")
    backbone = lm.backbone
    backbone.execution = dataclasses.replace(backbone.execution, target=Target.of_slice(parse_slice("v5e-8")))
    settings = batches.read_settings(ROWS, 8, 4096, {})
    data = batches.PackedBatches(
        batches.corpus_of(backbone, ROWS, settings).batches(4096, 8, True), backbone.execution.mesh
    )[0]
    lm.compile()
    lm._symbolic_build(data_batch=data)
    lm.make_train_function()
    arguments = lm.train_function.arguments(lm._get_jax_state(True, True, True, True), data)
    lowered = lm.train_function.jitted(arguments[0], {}).trace(*arguments).lower(lowering_platforms=("tpu",))
    kernels = work_of(lowered, backbone.execution.mesh.shape).kernels
    assert {name.split("_")[2] for name in kernels if name.startswith("splash")} >= {"fwd", "dkv"}
    assert f"4096x{2**15 + 8}x" not in lowered.as_text()


@pytest.mark.slow
@pytest.mark.long
def test_chats_in_a_table_with_validation_and_callbacks(llama, tmp_path):
    lm, written = with_lora(llama, mesh="fsdp=8"), []
    table = pandas.DataFrame({"ask": [f"{n}?" for n in range(24)], "say": ["Yes"] * 24})
    columns = {"prompt_column": "ask", "response_column": "say", "seq_len": 64}
    callbacks = [
        keras.callbacks.EarlyStopping(min_delta=100, patience=1, restore_best_weights=True),
        keras.callbacks.LambdaCallback(
            on_epoch_end=lambda *_: written.append(lm.generate("1?", max_new_tokens=2))
        ),
    ]
    lm.compile(keras.optimizers.Adafactor(0.05))
    history = lm.fit(table, None, 3, 9, 0, callbacks, validation_data=table[:5], **columns).history
    assert len(history["loss"]) == len(written) == 2
    assert history["val_loss"][1] < history["val_loss"][0]
    assert lm.evaluate(table[:5], verbose=0, **columns)[0] == pytest.approx(history["val_loss"][0], abs=1e-5)
    assert lm.snapshot()[0].prompting.chat


@pytest.mark.slow
@pytest.mark.long
def test_experts_learn_from_the_balance_loss(mixtral):
    lm = tpu_tune.load(mixtral, mesh="expert=2,fsdp=4")
    lm.compile(keras.optimizers.SGD(0.0))
    rows, routed, (config, tensors) = ROWS[:6], [], reference.read_model(mixtral)
    for row in rows:
        reference.logits(config, tensors, row["input_ids"], routed)
    balance = []
    for layer in range(2):
        chances = np.concatenate(routed[layer::2])
        chosen = chances >= np.sort(chances)[:, [-config["num_experts_per_tok"]]]
        balance.append(chances.shape[1] * chosen.mean(axis=0) @ chances.mean(axis=0))
    weight = lm.snapshot()[1].experts.balance_weight
    assert weight > 0
    expected = reference.mean_loss(config, tensors, rows)[0] + weight * np.mean(balance)
    assert losses_of(lm, rows, seq_len=32) == pytest.approx([expected], abs=1e-5)


@pytest.mark.slow
@pytest.mark.long
def test_all_weights_train_in_float32_under_bfloat16(llama):
    lm = tpu_tune.load(llama, simulate=1, dtype="bfloat16")
    before = np.asarray(lm.weights[-1].value, "f")
    lm.compile(keras.optimizers.Adam(1e-5, use_ema=True))
    losses_of(lm, ROWS, seq_len=32)
    np.testing.assert_allclose(np.abs(lm.weights[-1].numpy() - before), 1e-5, rtol=0.1)
    losses_of(lm, ROWS, seq_len=32)  # Keras has assigned the averages to the weights.
    assert {slot.dtype for slot in lm.optimizer.variables[1:]} == {"float32"}
    lm.backbone.enable_lora(2)
    with pytest.raises(tpu_tune.UserError, match="Call compile again, with a new optimizer"):
        lm.fit(ROWS)


def test_the_model_keeps_its_weights_when_a_step_fails(llama):
    def interrupted(y, logits):
        if isinstance(logits, jax.core.Tracer) and lm.train_function:
            raise KeyboardInterrupt
        return logits.mean(axis=-1)

    lm = with_lora(llama)
    before = jax.device_get(runs.weights(lm))
    lm.compile(loss=interrupted)
    with pytest.raises(KeyboardInterrupt):
        lm.fit(ROWS, batch_size=8, verbose=0)
    jax.tree.map(np.testing.assert_array_equal, runs.weights(lm), before)


@pytest.mark.slow
@pytest.mark.parametrize("is_distributed", [long(False), True])
def test_a_head_of_ones_own_trains_with_the_adapters_and_saves(llama, tmp_path, is_distributed):
    mesh = keras.distribution.DeviceMesh((4, 2), ["batch", "model"])
    distribution = keras.distribution.ModelParallel(layout_map=tpu_tune.layout_map(mesh, "default"))
    x, y = {"token_ids": IDS, "padding_mask": np.ones_like(IDS)}, IDS[:, 0] % 2
    with distribution.scope() if is_distributed else contextlib.nullcontext():
        backbone = with_lora(llama, dtype="float32").backbone
        pooled = keras.layers.GlobalAveragePooling1D()(backbone.output)
        model = keras.Model(backbone.input, keras.layers.Dense(2)(pooled))
        model.compile(keras.optimizers.Adam(0.02), LOGITS_LOSS(from_logits=True))
        losses = model.fit(x, y, epochs=12, verbose=0).history["loss"]
        assert losses[-1] < losses[0] / 2
        assert len(model.trainable_weights) == 6
        assert all(np.any(adapter.numpy()) for adapter in backbone.trainable_weights)
        model.save(tmp_path / "head.keras")
        expected = model(x)
    np.testing.assert_allclose(tpu_tune.load(tmp_path / "head.keras", simulate=1)(x), expected, atol=1e-4)


def freeze_one_block(lm):
    lm.backbone.get_layer("decoder_block_0").trainable = False
    lm.fit(ROWS, batch_size=8)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda lm: lm.fit(["a b", "c d"], [0, 1]), "y is for token ids"),
        (lambda lm: lm.fit(IDS), "Token ids need targets"),
        (lambda lm: lm.fit(IDS, IDS, packing=False), "packing has no effect on token ids"),
        (lambda lm: lm.fit(ROWS, pakcing=False), "Did you mean 'packing'"),
        (lambda lm: lm.fit(ROWS, validation_split=5), "between 0 and 1"),
        (lambda lm: lm.fit((["a", "b"], ["c", "d"])), "A tuple of texts and their targets"),
        (lambda lm: (setattr(lm, "preprocessor", str.split), lm.fit(ROWS)), "would ignore this preprocessor"),
        (freeze_one_block, "Set all blocks alike"),
    ],
)
def test_mistakes_are_named(llama, mistake, message):
    with pytest.raises(tpu_tune.UserError, match=message):
        mistake(tpu_tune.load(llama, simulate=1))


def test_a_quantized_model_trains_only_adapters(llama):
    with pytest.raises(tpu_tune.UserError, match=r"enable_lora\(rank\) for QLoRA"):
        tpu_tune.load(llama, simulate=1, quantize="int8").fit(ROWS)


def test_short_epochs_without_shuffling_go_through_all_the_data(llama):
    backbone, settings = tpu_tune.load(llama, simulate=1).backbone, batches.read_settings(ROWS, 4, 32, {})
    packed = batches.corpus_of(backbone, ROWS, settings).batches(32, 4, True)
    data = batches.PackedBatches(packed, backbone.execution.mesh, steps=1, shuffle=False)
    assert packed.per_epoch > 1
    for epoch, step in enumerate(2 * list(range(packed.per_epoch))):
        data.epoch = epoch
        np.testing.assert_array_equal(data[0][0].tokens, packed.batch(step).tokens)
