"""A preset that goes through KerasHub's own objects comes back with its tokens and its template."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import keras_hub
import pytest
import tokenizers
import transformers

import tpu_tune
from tests.support import data, models, runs
from tests.support.cases import slow
from tpu_tune.checkpoints.opening import open_model

LLAMA = models.LLAMA | {"attention_bias": False, "mlp_bias": False, "head_dim": 6}
CHAT = [
    {"role": "user", "content": "What is  1234 + 1?\n\n"},
    {"role": "assistant", "content": "It is 1235."},
]
CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + ': ' + m.content + '<|im_end|>' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant:' }}{% endif %}"
)


def like_smollm2(folder, end="<|im_end|>"):
    """It names a start token, which its template writes and no text gets, and splits numbers into digits."""
    trained = tokenizers.ByteLevelBPETokenizer()
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "</s>"]
    texts = [message["content"] for message in CHAT] * 4
    trained.train_from_iterator(texts, vocab_size=models.VOCAB, special_tokens=special, show_progress=False)
    backend = tokenizers.Tokenizer.from_str(trained.to_str())
    steps = [tokenizers.pre_tokenizers.Digits(individual_digits=True), backend.pre_tokenizer]
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(steps)
    names = {"bos_token": "<|im_start|>", "eos_token": end, "chat_template": CHATML}
    models.write_model(folder, LLAMA | {"bos_token_id": 1, "eos_token_id": special.index(end)})
    transformers.TokenizersBackend(tokenizer_object=backend, **names).save_pretrained(folder)
    return folder


def with_smollm2s_tokenizer(folder):
    names = ["tokenizer.json", "tokenizer_config.json", "generation_config.json"]
    models.write_model(folder, LLAMA | {"vocab_size": 49152, "bos_token_id": 1, "eos_token_id": 2})
    for name in names:
        file = huggingface_hub.hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name)
        shutil.copyfile(Path(file), folder / name)
    return folder


def exported(base, folder):
    return tpu_tune.export(tpu_tune.load(base, simulate=1), folder, format="keras-hub")


@pytest.mark.parametrize("write_base", [like_smollm2, slow(with_smollm2s_tokenizer)])
def test_a_llama_without_a_start_token_goes_there_and_back(tmp_path, write_base):
    base = write_base(tmp_path / "base")
    theirs = transformers.AutoTokenizer.from_pretrained(base)
    model = keras_hub.models.CausalLM.from_preset(str(exported(base, tmp_path / "preset")))
    for prompt in (
        "What is",
        theirs.apply_chat_template([{"role": "user", "content": "What"}], tokenize=False),
    ):
        inputs = model.preprocessor.generate_preprocess(prompt, sequence_length=64)
        assert inputs["token_ids"][inputs["padding_mask"]].tolist() == theirs(prompt).input_ids
    assert model.preprocessor.tokenizer.vocabulary_size() == len(theirs)

    model.save_to_preset(str(tmp_path / "again"))
    wanted = data.encode_chat(open_model(str(base)).tokenizer(), CHAT)
    assert data.encode_chat(open_model(str(tmp_path / "again")).tokenizer(), CHAT) == wanted
    if write_base is with_smollm2s_tokenizer:
        assert wanted[0] == theirs.apply_chat_template(CHAT)["input_ids"]
        assert model.generate("What is", max_length=6).startswith("What is")
        run = runs.train(model, [{"messages": CHAT}] * 8, tmp_path / "run", steps=1, seq_len=64)
        assert run.metrics[0]["tokens"] == 8 * len(wanted[0])


def test_llama_3s_tokenizer_class_keeps_another_end_token(tmp_path, capsys):
    preset = exported(like_smollm2(tmp_path / "base", end="</s>"), tmp_path / "preset")
    assert "puts a start token before every prompt" in capsys.readouterr().err
    merges = preset / "assets/tokenizer/merges.txt"
    merges.write_text(merges.read_text().partition("\n")[2])  # As KerasHub's own presets have it.
    assert json.loads((preset / "tokenizer.json").read_text())["class_name"] == "Llama3Tokenizer"
    model = keras_hub.models.CausalLM.from_preset(str(preset))
    assert tpu_tune.load(model, simulate=1).snapshot()[0].tokenizer().end_token == "</s>"
