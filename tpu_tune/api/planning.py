"""`plan`: what fits on a TPU that need not be here, and how fast it would run."""

import dataclasses
import math
import os
from pathlib import Path
from typing import Any, cast

from tpu_tune.data import objects
from tpu_tune.data.corpus import Corpus, look_at
from tpu_tune.data.preparing import reading_for
from tpu_tune.data.sources import require_data
from tpu_tune.dependencies import pip_for_tpu
from tpu_tune.display import warn
from tpu_tune.errors import UserError
from tpu_tune.files import user_path
from tpu_tune.model.spec import Spec
from tpu_tune.parsing import PathLike, mesh_text, parse
from tpu_tune.planning import checking, worker
from tpu_tune.planning.advice import advice
from tpu_tune.planning.precision import precision_notes
from tpu_tune.planning.report import Plan, make_plan
from tpu_tune.planning.search import Candidate, ranked
from tpu_tune.planning.sizes import spec_of
from tpu_tune.settings import PlanSettings
from tpu_tune.sharding.hardware import parse_slice
from tpu_tune.train import defaults
from tpu_tune.train.stored import StoredModel, open_model
from tpu_tune.weights import live

_BYTES_PER_TOKEN = 4
_NO_COMPILER = f"the TPU compiler is not installed. On Linux, {pip_for_tpu()} brings it."


def plan(config: PathLike | None = None, **settings: Any) -> Plan:
    """Ranks the ways to train `model` on the slice `tpu`, such as "v5e-8". Loads no weights.

    Takes every setting of `tpu-tune plan` as a keyword. Those that are given stay fixed.
    """
    with live.named(settings.get("model"), config_only=True) as name:
        return _plan(parse(PlanSettings, objects.with_names(settings | {"model": name}), config))


def _plan(given: PlanSettings) -> Plan:
    tpu = parse_slice(given.tpu, given.slices)
    hlo_file = _hlo_file(given.save_hlo)
    if given.simulate or given.device not in ("auto", "tpu"):
        warn(f"this plan is for {tpu.name}; --simulate and --device play no part in it.")
    if given.mesh and math.prod(given.mesh.values()) != tpu.all_devices:
        raise UserError(
            f"The mesh {mesh_text(given.mesh)} takes {math.prod(given.mesh.values())} device(s), but "
            f"{tpu.label} has {tpu.all_devices}. Change it, or leave it out of the flags and the config."
        )
    spec = spec_of(given.model, given.checkpoint, given.use_ema)
    given = dataclasses.replace(given, seq_len=defaults.seq_len(given.seq_len, spec))
    candidates = ranked(given, spec, tpu)
    notes: list[str] = []
    steps = _steps(candidates[0], spec, notes)
    options = _options(given, candidates, notes)
    best = options[0]
    if hlo_file and best.hlo:
        hlo_file.write_text(best.hlo, encoding="utf-8")
    elif hlo_file:
        warn(f"no step compiled, so {hlo_file} was not written.")
    if best.fits:
        notes += _caveats(best)
    notes += precision_notes(best.candidate.workload, given)
    changes = [] if best.fits else advice(given, spec, best.candidate, best.peak_bytes)
    return make_plan(given, options, steps, changes, notes)


def _caveats(best: checking.Option) -> list[str]:
    notes, tpu = best.candidate.layout.warnings(), best.candidate.workload.tpu
    if not (best.compiled or best.candidate.is_safe):
        notes.append("The fit is too tight for the cost model to be sure of it.")
    if tpu.count > 1:
        notes.append("Start the same command on every host of all slices, as Cloud TPU Multislice does.")
    elif tpu.devices > 8 and tpu.chip.name == "v7x":  # `launch` cannot reach Compute Engine instances.
        notes.append(f"{tpu.name} has several hosts. Start the same command on each of them.")
    elif tpu.devices > 8:
        notes.append(f"{tpu.name} has several hosts. `tpu-tune launch` starts the run on all of them.")
    return notes


def _hlo_file(name: str | None) -> Path | None:
    if name is None:
        return None
    if not worker.has_compiler():
        raise UserError(f"--save-hlo has nothing to write: {_NO_COMPILER}")
    path = user_path(name)
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise UserError(
            f"Cannot write --save-hlo {name}. Give a file in a folder that exists and is writable."
        )
    return path


def _options(
    given: PlanSettings, candidates: list[Candidate[Any]], notes: list[str]
) -> list[checking.Option]:
    has_compiler = worker.has_compiler()
    reason = "--no-compile was given." if not given.compile else _NO_COMPILER
    try:
        if given.compile and has_compiler:
            return checking.checked(candidates)
        if given.compile and candidates[0].fits:
            options = checking.lowered(candidates)
            notes.append(
                "The first choice lowers for this TPU, kernels included, which says nothing of its memory. "
                f"The figures are from the cost model, since {_NO_COMPILER}"
            )
            return options
    except worker.CompilerFailed as error:
        reason = f"{'the TPU compiler' if has_compiler else 'lowering for the TPU'} failed: {error}"
        warn(reason)
    notes.append(f"These figures are from the cost model alone: {reason}")
    return [checking.estimated(candidate) for candidate in candidates]


def _steps(candidate: Candidate[PlanSettings], spec: Spec, notes: list[str]) -> int | None:
    """The run's length, if the settings or the data tell it."""
    s, seq_len, rows = candidate.settings, candidate.workload.seq_len, candidate.workload.batch_size
    require_data([*(s.data or ()), *(s.eval_data or ())])
    if s.steps or not s.data:
        return s.steps
    try:
        stored = open_model(s.model, s.checkpoint)
        has_tokenizer = stored.source.has_tokenizer
    except UserError:
        stored, has_tokenizer = None, False
    stored = stored and stored.with_chats(s)
    shaped = look_at(s.data, s, stored.run_settings if stored else None, without=s.eval_data)
    if not has_tokenizer and any(one.shape.kind != "input_ids" for one in shaped):
        notes.append(f"The tokenizer is not at hand, so the data counts as {_BYTES_PER_TOKEN} bytes a token.")
        filled = sum(one.source.size for one in shaped) / _BYTES_PER_TOKEN / seq_len
        if not s.packing:
            filled = max(filled, sum(1 for one in shaped for _ in one.source.rows(reading_for(one.settings))))
        return defaults.steps(s.epochs, math.ceil(filled * (1 - (s.eval_split or 0)) / rows))
    corpus = Corpus.tokenized(
        shaped, s, spec.vocab, lambda: cast(StoredModel, stored).tokenizer(), s.data_weights
    )
    if s.eval_split:
        corpus, _ = corpus.split(s.eval_split, s.seed)
    batches = corpus.fitted(seq_len).batches(seq_len, rows, s.packing, s.seed)
    notes.append(f"The data has {batches.tokens:,} tokens, and fills its rows to {batches.fill:.0%}.")
    return defaults.steps(s.epochs, batches.per_epoch)
