"""`finetune`: everything that can be checked is checked, and then the weights load and the loop runs."""

import dataclasses
import math
from typing import Any

from tpu_tune.api.fitting import Fitting
from tpu_tune.api.run import Run
from tpu_tune.cost.experts import choose_exchange
from tpu_tune.cost.timing import move_cost
from tpu_tune.data import objects
from tpu_tune.data.batches import Batches
from tpu_tune.data.corpus import COLUMN_SETTINGS, Corpus, check_settings, columns_used, look_at
from tpu_tune.data.sources import full_name, require_data
from tpu_tune.display import say, warn
from tpu_tune.errors import UserError
from tpu_tune.files import user_path
from tpu_tune.folders import link_tree
from tpu_tune.model.block import Params
from tpu_tune.model.decoder import Decoder
from tpu_tune.model.spec import lora_targets
from tpu_tune.ops.attention import choose_kernel
from tpu_tune.ops.grouped import Grouping
from tpu_tune.parsing import PathLike, flag_value, parse
from tpu_tune.settings import Sources, TrainSettings
from tpu_tune.sharding.devices import find_devices
from tpu_tune.train import defaults, loop, resume
from tpu_tune.train.checkpoints import find_checkpoint, saved_steps
from tpu_tune.train.migration import Terms
from tpu_tune.train.optimizer import learning_rates
from tpu_tune.train.run_folder import Record, RunFolder
from tpu_tune.train.step import Job
from tpu_tune.train.stored import StoredModel, open_model, open_run
from tpu_tune.weights import live

_FEW_STEPS = 20


def finetune(config: PathLike | None = None, **settings: Any) -> Run:
    """Fine-tunes `model` on `data` into the folder `output`. The same call again resumes.

    Takes every setting of `tpu-tune train` as a keyword. They win over those in the YAML file `config`.
    `model` may also be a KerasHub `CausalLM`, which is then kept in the run's folder. `data` may also be a
    list of texts or of rows, a DataFrame, a data set, or a list of sources.
    """
    with live.named(settings.get("model")) as name:
        given = _absolute(parse(TrainSettings, objects.with_names(settings | {"model": name}), config))
        return _finetune(given, keep_source=live.is_live(settings.get("model")))


def _finetune(given: TrainSettings, keep_source: bool) -> Run:
    folder = RunFolder(given.output)
    folder.require_usable()
    done = max(saved_steps(folder.path), default=0)
    if done:
        before, record_before = folder.read()
        given, stored = resume.continued(given, before), resume.reopened(folder, given)
    else:
        stored = open_model(given.model, given.checkpoint)

    stored = stored.with_chats(given)
    given = dataclasses.replace(given, seq_len=defaults.seq_len(given.seq_len, stored.spec))
    fitting = Fitting(given, stored.spec, find_devices(given.device, given.simulate))
    job = fitting.job
    _announce(job)
    if stored.dropouts:
        warn(f"tpu-tune trains without dropout, although the model has {', '.join(stored.dropouts)}.")
    given, corpus, held_out = _corpora(given, stored)
    batches = corpus.batches(job.seq_len, job.batch_size, given.packing, given.seed)
    steps = _steps(given, batches)
    if done:
        if corpus.fingerprint() != record_before.data_sha256:
            raise resume.refusal(
                given, f"{flag_value(given.data)} does not give the tokens that it was trained on"
            )
        if steps < done:
            raise UserError(f"{given.output} is at step {done} already. Ask for at least {done} steps.")
        if steps == done:
            say(f"{given.output} has finished its {steps} steps. Raise --steps or --epochs to train on.")
            return Run(folder.path, lambda: _decoder(job, stored.load(job.spec, job.layout.arrays), folder))
        change = "stretched" if steps > (before.steps or 0) else "shortened"
        changed = f", with the schedule {change} from {before.steps} steps" if steps != before.steps else ""
        say(f"Resuming after step {done} of {steps}{changed}.")

    step_fn = fitting.compile()
    job = fitting.job
    chosen, course = _course(fitting, batches, steps, held_out)
    given = dataclasses.replace(chosen, **{name: getattr(given, name) for name in COLUMN_SETTINGS})
    record = _record(given, stored, corpus)
    if keep_source or stored.source.location.folder == folder.source:
        given = dataclasses.replace(given, model=str(folder.source))
        record = dataclasses.replace(record, source=folder.OWN_SOURCE)
    folder.start(given, record, done)
    if keep_source and not done:
        link_tree(stored.source.location.folder, folder.source)
    if stored.tuned and record.base_step and not done:
        stored.tuned.copy_to(folder.base)  # The other run may prune that checkpoint, or be deleted.
    say("Loading the weights.")
    with fitting.out_of_memory_explained():
        frozen = stored.load(job.spec, job.frozen)
        if done:
            state = find_checkpoint(folder.path, done).restore(job.state)
        else:
            state = job.initial_state(stored.load(job.spec, job.trained, given.seed))
        params = loop.train(job, step_fn, state, frozen, course, folder)
    fitting.report_speed([line for line in folder.metrics() if line["step"] > done])
    say(f"Saved step {steps} in {folder.path}")
    return Run(folder.path, lambda: _decoder(job, params, folder))


def _absolute(settings: TrainSettings) -> TrainSettings:
    """Checks the files, and spells paths and targets in one way, so that a later command compares equal."""
    changed: dict[str, Any] = {}
    for name in ("data", "eval_data"):
        if names := getattr(settings, name):
            require_data(names)
            changed[name] = Sources(map(full_name, names))
    for name in ("model", "layout", "chat_template", "output"):
        if value := getattr(settings, name):
            path = user_path(value)
            if name == "output" or (path.is_dir() if name == "model" else path.is_file()):
                changed[name] = str(path.resolve())
    if changed.get("model") == changed["output"]:
        raise UserError("--model and --output are the same folder. Choose a new --output.")
    if settings.lora_targets:
        changed["lora_targets"] = lora_targets(settings.lora_targets)
    return dataclasses.replace(settings, **changed)


def _announce(job: Job) -> None:
    devices = job.how.mesh.devices
    kernel, reason = choose_kernel(devices.flat[0], job.how.dtype, job.spec.head_dim, job.spec.attention_cap)
    trained = sum(math.prod(weight.shape) for weight in job.trained.values())
    say(job.layout)
    say(
        f"Training {trained:,} parameters on {devices.size} × {devices.flat[0].device_kind} "
        f"in {job.how.dtype}. Attention: {kernel}{f' ({reason})' if reason else ''}. "
        f"Microbatch: {job.microbatch_size} rows. Recompute: {job.how.recompute}."
    )
    if experts := job.spec.experts:
        device, axis = devices.flat[0], job.how.mesh.shape["expert"]
        kernel = "Megablox" if Grouping(device, 0).megablox else "a loop of tiles"
        exchange = choose_exchange(device.device_kind, experts.top_k, axis) if axis > 1 else "none"
        say(
            f"Experts: top {experts.top_k} of {experts.count}, by {kernel}. "
            f"Exchange: {exchange}. Balance loss: {experts.balance_weight:g}."
        )
        if experts.bias_rate:
            warn("eval and generate use the routers' bias, but exports cannot hold it.")


def _corpora(settings: TrainSettings, stored: StoredModel) -> tuple[TrainSettings, Corpus, Corpus | None]:
    """`settings` with the columns that were used, the data to train on, and the data held out."""
    assert settings.seq_len
    shaped = look_at(settings.data, settings, stored.run_settings)
    check_settings(shaped, settings)
    s = dataclasses.replace(settings, **columns_used(shaped))
    held_shaped = look_at(s.eval_data, s) if s.eval_data else []  # Its mistakes show before the long work.
    corpus = Corpus.tokenized(shaped, s, stored.spec.vocab, stored.tokenizer, s.data_weights)
    held_out = Corpus.tokenized(held_shaped, s, stored.spec.vocab, stored.tokenizer) if held_shaped else None
    if s.eval_split:
        corpus, held_out = corpus.split(s.eval_split, s.seed)
    return s, corpus.fitted(settings.seq_len), held_out and held_out.fitted(settings.seq_len)


def _steps(settings: TrainSettings, batches: Batches) -> int:
    """The run's length, which is announced with the data."""
    steps = settings.steps or defaults.steps(settings.epochs, batches.per_epoch)
    (rows, seq_len), examples, epochs = (
        batches.shape,
        sum(map(len, batches.sources)),
        steps / batches.per_epoch,
    )
    say(
        f"Data: {examples:,} examples, {batches.tokens:,} tokens, in {batches.rows:,} rows of {seq_len} that "
        f"are {batches.fill:.0%} full. {steps:,} steps of {rows} rows make {epochs:.2f} epochs."
    )
    if len(batches.sources) > 1:
        for source, share, rounds in zip(batches.sources, batches.shares, batches.rounds, strict=True):
            say(
                f"  {source.name}: {share:.0%} of the tokens, and the run reads it {rounds * epochs:.2f} "
                "times."
            )
    if not settings.steps and steps < _FEW_STEPS and batches.rows < examples:
        warn(
            f"packing leaves only {steps} step(s), which may be too few to learn from. Raise --epochs, "
            "lower --seq-len or --batch-size, or pass --no-packing."
        )
    return steps


def _course(
    fitting: Fitting, batches: Batches, steps: int, held_out: Corpus | None
) -> tuple[TrainSettings, loop.Course]:
    """The course, and `settings` with the length and rates that it took."""
    settings, job = fitting.settings, fitting.job
    peak = (
        defaults.LEARNING_RATES[settings.method] if settings.learning_rate is None else settings.learning_rate
    )
    warmup = defaults.warmup_steps(settings.warmup_steps, steps)
    course = loop.Course(
        batches,
        learning_rates(settings.schedule, peak, warmup, steps),
        held_out.batches(job.seq_len, job.microbatch_size, settings.packing) if held_out else None,
        settings.eval_every,
        settings.checkpoint_every,
        settings.profile,
        Terms(settings.migrate_every, move_cost(fitting.workload), settings.checkpoint_every),
    )
    return dataclasses.replace(
        settings, steps=steps, epochs=None, learning_rate=peak, warmup_steps=warmup
    ), course


def _record(settings: TrainSettings, stored: StoredModel, corpus: Corpus) -> Record:
    record = stored.record(corpus)
    # A fully tuned run holds every weight itself.
    return record if settings.method == "lora" else dataclasses.replace(record, base_step=None)


def _decoder(job: Job, params: Params, folder: RunFolder) -> Decoder:
    return Decoder(job.spec, job.how, params, open_run(folder).tokenizer)
