"""Takes rows through the data layer without a model."""

import itertools

from tests.support import models
from tpu_tune.config.commands import InspectSettings
from tpu_tune.config.parsing import parse
from tpu_tune.data.batching.corpus import Corpus
from tpu_tune.data.chat.templates import Prompting
from tpu_tune.data.sources import python_objects
from tpu_tune.data.sources.formatted import open_sources
from tpu_tune.data.tokenization.tokenizer import Tokenizer


def tokenizer_in(folder, vocab=models.VOCAB, **prompting):
    return Tokenizer(folder, [], vocab, Prompting(**prompting))


def corpus(data, tokenizer=None, **settings):
    given = parse(
        InspectSettings, python_objects.with_names({"model": "m", "data": data, "seq_len": 64, **settings})
    )
    shaped = open_sources(given.data, given)
    return Corpus.tokenized(shaped, given, models.VOCAB, lambda: tokenizer, given.data_weights, models.START)


def items(data, tokenizer=None, **settings):
    """The ids and labels of each example, as lists."""
    (source,) = corpus(data, tokenizer, **settings).sources
    return [tuple(array.tolist() for array in source[index]) for index in range(len(source))]


def encode_chat(tokenizer, messages, **columns):
    return items([{"messages": messages, **columns}], tokenizer)[0]


def trained_runs(tokenizer, labels):
    runs = itertools.groupby(labels, lambda label: label != -100)
    return [tokenizer.decode(list(ids)) for trained, ids in runs if trained]


def turns(*texts):
    return [
        {"role": role, "content": text} for role, text in zip(itertools.cycle(("user", "assistant")), texts)
    ]
