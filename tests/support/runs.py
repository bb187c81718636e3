"""Short training runs for tests. They share shapes, and so compiled programs."""

import tpu_tune

SMALL = {"seq_len": 32, "batch_size": 8, "simulate": 1, "learning_rate": 1e-2}


def train(model, data, output, **settings):
    return tpu_tune.finetune(model=model, data=data, output=output, **(SMALL | settings))


def losses(run):
    return [line["loss"] for line in run.metrics]


def weights(model):
    return {variable.path: variable.value for variable in model.weights}
