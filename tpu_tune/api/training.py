"""`finetune`: everything that can be checked is checked, and then the weights load and the loop runs."""

import dataclasses
import functools
import math
import time
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import jax

from tpu_tune.api.auto_config import AutoConfig, slice_of
from tpu_tune.api.batch_sizing import sized
from tpu_tune.api.data_loading import announced_steps, training_data
from tpu_tune.api.device_memory import free_devices
from tpu_tune.api.keras_model import Decoder
from tpu_tune.api.run import Run
from tpu_tune.checkpoints.runs import locking, saving, source_files
from tpu_tune.checkpoints.runs.run_folder import RunFolder, RunRecord
from tpu_tune.checkpoints.sources import in_memory
from tpu_tune.checkpoints.stored import open_model, open_run
from tpu_tune.config.fields import setting_names
from tpu_tune.config.parsing import PathLike, as_config, flag, parse
from tpu_tune.config.settings import ChatSettings, TrainSettings
from tpu_tune.config.values import Sources
from tpu_tune.console.display import say, warn
from tpu_tune.data.batching.sizing import require_room
from tpu_tune.data.sources import python_objects
from tpu_tune.data.sources.source import full_name, require_data
from tpu_tune.errors import UserError
from tpu_tune.model.block import Params
from tpu_tune.model.config import MTP, lora_targets
from tpu_tune.model.variables import lay_out
from tpu_tune.planning.cost.routing import move_cost
from tpu_tune.planning.search import ranked
from tpu_tune.sharding import hosts
from tpu_tune.sharding.devices import find_devices, find_target
from tpu_tune.storage.files import user_path
from tpu_tune.storage.places import Place
from tpu_tune.train import defaults, loop, restacking, resume
from tpu_tune.train.averaging import Average, check_length
from tpu_tune.train.migration import Migration, Terms
from tpu_tune.train.optimizer import learning_rates
from tpu_tune.train.stopping import Wish
from tpu_tune.train.trackers import require_trackers

_OF_ONE_HOST = setting_names(TrainSettings, may_differ_by_host=True)


def finetune(config: PathLike | None = None, **settings: Any) -> Run:
    """Fine-tunes `model` on `data` into the folder `output`. The same call again resumes.

    Takes every setting of `tpu-tune train` as a keyword. They win over those in the YAML file `config`.
    `model` may also be a KerasHub `CausalLM`, which is then kept in the run's folder. `data` may also be a
    list of texts or of rows, a DataFrame, a data set, or a list of sources.
    """
    try:
        return _finetune(config, settings)
    except (KeyboardInterrupt, UserError) as error:
        # A notebook keeps the last traceback, whose frames would keep the weights on the devices.
        error.__context__ = None
        raise error.with_traceback(None) from None


def _finetune(config: PathLike | None, settings: dict[str, Any]) -> Run:
    started = time.monotonic()
    with in_memory.as_preset(settings.get("model")) as name:
        given = parse(TrainSettings, python_objects.with_names(settings | {"model": name}), config)
        devices = find_devices(given.device, given.simulate, given)
        with hosts.together():
            given, folder = _absolute(given), RunFolder(given.output)
            folder.require_usable()
            require_trackers(given.trackers or ())
            saving.wait_for_abandoned_writes()
        free_devices()
        with hosts.loss_explained(), locking.owning(folder.place) as check_owner:
            with hosts.together():
                training = _Training(
                    given, folder, devices, keeps_source=in_memory.is_keras_hub_model(settings.get("model"))
                )
            with training.fitting.out_of_memory_explained():
                return training.run(started + given.max_time.seconds if given.max_time else None, check_owner)


def _absolute(settings: TrainSettings) -> TrainSettings:
    """Checks the files, and spells paths and targets in one way, so that a later command compares equal."""
    changed: dict[str, Any] = {"output": Place.of(settings.output).name}
    for name in setting_names(TrainSettings, reads="data"):
        if names := getattr(settings, name):
            require_data(names)
            changed[name] = Sources(map(full_name, names))
    folders = setting_names(TrainSettings, reads="folder")
    for name in (*folders, *setting_names(TrainSettings, reads="file")):
        if value := getattr(settings, name):
            path = user_path(value)
            if path.is_dir() if name in folders else path.is_file():
                changed[name] = str(path.resolve())
    if changed.get("model", settings.model) == changed["output"]:
        raise UserError("--model and --output are the same folder. Choose a new --output.")
    if settings.lora_targets:
        changed["lora_targets"] = lora_targets(settings.lora_targets)
    return dataclasses.replace(settings, **changed)


class _Training:
    """Making one reads and checks the model's config and the data, which each host does alone."""

    def __init__(
        self, given: TrainSettings, folder: RunFolder, devices: Sequence[jax.Device], keeps_source: bool
    ) -> None:
        self.folder = folder
        past = self.past = resume.find_resume_state(folder, given)
        accepts_skipping = bool(given.seq_len)
        if past:
            given, stored = past.continued_settings(given), past.open_model(given)
        else:
            stored = open_model(given.model, given.checkpoint, given.use_ema)
        self.keeps_source = past.record.source == RunFolder.OWN_SOURCE if past else keeps_source
        self.stored = stored = stored.with_chats(given)
        given = self._read_data(given, devices, accepts_skipping)
        self.source_files = stored.source.small_files  # Read now: they may be edited while the step compiles.
        self.fitting = AutoConfig(given, stored.model_config, devices)
        self.fitting.announce()
        if stored.dropouts:
            warn(f"tpu-tune trains without dropout, although the model has {', '.join(stored.dropouts)}.")
        job = self.fitting.job
        self.batches = self.corpus.batches(
            job.seq_len, job.batch_size, given.packing, given.seed, given.pack_len
        )
        self.steps = announced_steps(given, self.batches)
        if given.ema:
            check_length(given.ema, given.ema_every or 1, self.steps)
        peak = defaults.LEARNING_RATES[given.method] if given.learning_rate is None else given.learning_rate
        warmup = defaults.warmup_steps(given.warmup_steps, self.steps)
        self.rates = learning_rates(given.schedule, peak, warmup, self.steps)
        self.resolved: dict[str, Any] = {
            "steps": self.steps,
            "epochs": None,
            "learning_rate": peak,
            "warmup_steps": warmup,
        }
        self.keep = self.resolved["keep_checkpoints"] = given.keep_checkpoints or defaults.KEPT_CHECKPOINTS
        if self.keeps_source:
            self.resolved["model"] = str(folder.source)
        if past:  # They still hold where this command leaves them out.
            for name in ChatSettings.__dataclass_fields__:
                self.resolved[name] = getattr(given, name) or getattr(past.settings, name)

    def _read_data(
        self, given: TrainSettings, devices: Sequence[jax.Device], accepts_skipping: bool
    ) -> TrainSettings:
        """Sets `corpus` and `held_out`, and gives the settings with all that the data decides."""
        model_config, tpu = self.stored.model_config, slice_of(find_target(devices, given.simulate), devices)
        defaults.check_seq_len(given.seq_len, model_config)
        ranked(given, model_config, tpu)  # Refuses settings that cannot work, before the long work.
        given, corpus, held_out = training_data(given, self.stored)
        given = sized(given, model_config, tpu, corpus, held_out)
        assert given.seq_len
        self.corpus = corpus.fitted(given.seq_len)
        self.held_out = held_out and held_out.fitted(given.seq_len)
        if self.past:
            is_same = self.past.require_same_tokens(given, self.stored.prompting, self.corpus)
            if not (is_same or accepts_skipping):
                limit = f"the run keeps its rows of {given.seq_len:,}"
                require_room([corpus], given.seq_len, limit, "Start a new run with --model set to this one")
        return given

    @property
    def settings(self) -> TrainSettings:
        """With nothing left open."""
        return dataclasses.replace(self.fitting.settings, **self.resolved)

    def run(self, deadline: float | None, check_owner: Callable[[], None]) -> Run:
        self._require_same_on_all_hosts()
        fitting, first_job = self.fitting, self.fitting.job
        checkpoint, state, averaged = self.past.restore(first_job.state) if self.past else (None, None, {})
        done = checkpoint.step if checkpoint else 0
        if done >= self.steps:
            return self._finished(done)
        if self.past:
            self._announce_resuming(self.past, done)
        step_fn, job, s = fitting.compile(), fitting.job, self.settings
        if self.past and job is not first_job:
            del state
            checkpoint, state, averaged = self.past.restore(job.state)
        self._begin(done)
        say("Loading the weights.")
        with hosts.together():
            terms = Terms(0 if s.ema else s.migrate_every, move_cost(fitting.workload), s.checkpoint_every)
            load = functools.partial(self.stored.load, job.model_config, seed=s.seed, order=job.block_order)
            migration = Migration(job, load(job.frozen), terms)
            state = state or job.initial_state(load(job.trained))
        if checkpoint:
            state, averaged = restacking.for_stages(job, (state, averaged))
        state = migration.resumed(state, checkpoint.facts() if checkpoint else {})
        held_out = (
            self.held_out.batches(job.seq_len, job.microbatch_size, s.packing) if self.held_out else None
        )
        course = loop.Course(s, self.batches, self.rates, held_out, self.keep, deadline, check_owner)
        average = Average(averaged or state.weights, s.ema, s.ema_every or 1) if s.ema else None
        del averaged
        outcome = loop.train(job, step_fn, state, average, migration, course, self.folder)
        hosts.gather(None)  # The first host has finished with the folder.
        if hosts.is_first():
            fitting.report_speed([line["seconds"] for line in self.folder.metrics() if line["step"] > done])
        say(f"Saved step {outcome.step} in {self.folder}")
        if outcome.reason:
            why = f" within --max-time {s.max_time}" if outcome.reason is Wish.OUT_OF_TIME else ""
            say(
                f"Stopped{why}, {self.steps - outcome.step:,} steps before the end. The same command goes on."
            )
            outcome.reason.pass_on()
        return self._result(outcome.weights, outcome.step == self.steps)

    def _require_same_on_all_hosts(self) -> None:
        if hosts.count() > 1:
            facts = {flag(n): value for n, value in as_config(self.settings).items() if n not in _OF_ONE_HOST}
            facts |= {
                "their model": repr(self.fitting.job.model_config),
                "their layout": self.fitting.job.layout.to_dict(),
            }
            facts |= {"their data": [c and c.fingerprint() for c in (self.corpus, self.held_out)]}
            hosts.require_same(facts | {"their checkpoints": self.past and self.past.steps})

    def _finished(self, done: int) -> Run:
        if done > self.steps:
            raise UserError(f"The run is at step {done} already. Ask for at least {done} steps.")
        assert self.past
        if (
            self.past.folder.place != self.folder.place
            or self.past.settings.steps != done
            or self.past.steps[-1] > done
        ):
            self._begin(done)
        say(f"{self.folder} has finished its {done} steps. Raise --steps or --epochs to train on.")
        return self._result({}, True)

    def _announce_resuming(self, past: resume.ResumeState, done: int) -> None:
        message, before = f"Resuming after step {done} of {self.steps}", past.settings.steps or 0
        if self.steps != before:
            s = self.settings
            was = learning_rates(s.schedule, s.learning_rate or 0, s.warmup_steps or 0, max(before, done))[
                done - 1
            ]
            message += (
                f", with the schedule {'stretched' if self.steps > before else 'shortened'} from {before} "
                f"steps: the learning rate was {was:.3g}, goes on at {self.rates[done]:.3g} and ends at "
                f"{self.rates[-1]:.3g}"
            )
        say(f"{message}.")

    def _begin(self, done: int) -> None:
        """Makes the output folder this run's, as it stood after step `done`."""
        s, folder, stored, past = self.settings, self.folder, self.stored, self.past
        with hosts.together():
            record = self._record(done)  # Every host fetches the weights for this, and all at once.
        hosts.require_same({"their weights": record.source_sha256})
        with hosts.together():
            if not hosts.is_first():
                return
            try:
                saving.remove_unfinished(folder.place)
                self._require_space(done)
                if folder.exists():  # Its record must never name files that a kill has left unwritten.
                    source_files.keep(self.source_files, folder.source_files)
                folder.start(s, record, self.fitting.job.layout.table(), past.folder if past else None, done)
                source_files.keep(self.source_files, folder.source_files)
                if past:
                    past.prepare_output(folder, done, self.keep)
                    return
                if self.keeps_source:
                    Place.of(stored.source.location.folder).copy_to(folder.source)
                # The other run may prune that checkpoint, or be deleted.
                if stored.tuned and record.base_step:
                    folder.base.remove()
                    stored.tuned.copy_to(folder.base)
            except OSError as error:
                raise UserError(
                    f"Cannot write to {folder}: {error.strerror}. Free some space, or choose another "
                    "--output."
                ) from None

    def _record(self, done: int) -> RunRecord:
        before = self.past.record if self.past else None
        changed: dict[str, Any] = {"source": RunFolder.OWN_SOURCE} if self.keeps_source else {}
        if self.settings.method == "full":  # It holds every weight itself.
            changed["base_step"] = None
        changed["start_sha256"] = before.start_sha256 if before else self.stored.start_digest()
        changed["rows_sha256"] = self.corpus.rows_digest()
        changed["eval_sha256"] = (
            self.held_out.fingerprint() if self.held_out else before and before.eval_sha256
        )
        new_id = uuid.uuid4().hex[:12] if "wandb" in (self.settings.trackers or ()) else None
        changed["wandb_id"] = (before and before.wandb_id) or new_id
        changed["best_after"] = before.best_after if before else 0
        if before and before.eval_sha256 not in (None, changed["eval_sha256"]):
            say("The held-out data has changed, so the search for the best checkpoint starts again.")
            changed["best_after"] = done
        return dataclasses.replace(self.stored.record(self.corpus), **changed)

    def _require_space(self, done: int) -> None:
        s, source, job = self.settings, self.stored.source, self.fitting.job
        periods = filter(None, (s.checkpoint_every, s.eval_every))
        planned = 1 + sum((self.steps - 1) // period - done // period for period in periods)
        if self.past and self.past.folder.place != self.folder.place:
            planned += min(len(self.past.steps), self.keep)
        export = sum(math.prod(tensor.shape) * tensor.dtype.itemsize for tensor in source.tensors.values())
        most = self.keep + 1 + bool(s.eval_every)
        saving.require_space(
            self.folder.place,
            saving.size_of([job.state, job.trained if s.ema else {}]),
            planned,
            most,
            export,
        )

    def _result(self, weights: Params, is_finished: bool) -> Run:
        job, folder, source = self.fitting.job, self.folder, None if self.keeps_source else self.stored.source

        reopened = functools.cache(lambda: open_run(folder, source=source).detached())
        if weights:  # They belong to the run as it is now, whatever becomes of its folder.
            reopened()
        is_base_in_folder = self.keeps_source or self.stored.tuned

        def model(held: Params) -> Decoder:
            stored = reopened()
            execution, layout = dataclasses.replace(job.for_inference, pipeline=None), job.layout
            if job.execution.pipeline:
                layout = lay_out(
                    stored.model_config, layout.rules, layout.mesh, execution.dtype, training=False
                )
            arrays = {path: a for path, a in layout.arrays.items() if not path.startswith(MTP)}
            params = {
                path: jax.device_put(held[path], a.sharding) for path, a in arrays.items() if path in held
            }
            params |= stored.load(
                stored.model_config, {path: a for path, a in arrays.items() if path not in held}
            )
            return Decoder(
                stored.model_config, execution, {path: params[path] for path in arrays}, stored.tokenizer
            )

        return Run(
            folder, model, weights, set(job.layout.arrays if is_base_in_folder else job.trained), is_finished
        )
