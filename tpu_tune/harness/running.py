"""Builds the selected tasks, which fetches their data, and has the harness run them on our model."""

from collections.abc import Callable
from typing import Any

import lm_eval
from lm_eval.defaults import DEFAULT_OTHER_SEED
from lm_eval.tasks import TaskManager

from tpu_tune.checkpoints.stored_model import StoredModel
from tpu_tune.config.commands import EvalSettings
from tpu_tune.console.display import say, warn
from tpu_tune.errors import UserError
from tpu_tune.harness import sample_log
from tpu_tune.harness.adapter import HarnessModel
from tpu_tune.harness.decoding import sampling_of
from tpu_tune.harness.library import contained
from tpu_tune.harness.results import scores_by_task
from tpu_tune.harness.selection import TaskSelection
from tpu_tune.model.execution import Execution
from tpu_tune.sharding import hosts

_BOOTSTRAP_DRAWS = 1000
"""For the standard errors that have no formula. The harness's 100,000 take minutes in one process."""


def run_tasks(
    selection: TaskSelection,
    settings: EvalSettings,
    stored: StoredModel,
    execution: Execution,
    get_params: Callable[[], Any],
) -> dict[str, Any]:
    """`get_params` is first called once the tasks' data is here, and their prompts are made."""
    is_chat = settings.tasks_are_chats
    with contained():
        with hosts.together():
            sample_log.check(settings.log_samples)
            _check_template(settings, stored)
            model = HarnessModel(stored, execution, get_params, settings)
            built = _build(selection)
            _set_shots(built["tasks"], settings.num_fewshot)
            _check_generation(built["tasks"], stored, model.max_length)
        try:
            results = lm_eval.evaluate(
                lm=model,
                task_dict=built,
                limit=settings.limit,
                bootstrap_iters=_BOOTSTRAP_DRAWS,
                log_samples=True,
                system_instruction=stored.prompting.system if is_chat else None,
                apply_chat_template=is_chat,
                fewshot_as_multiturn=is_chat,
            )
        except Exception as error:  # A task's templates and functions can raise anything.
            if model.has_started or isinstance(error, UserError):
                raise
            raise UserError(
                f"Cannot make the tasks' prompts: {_described(error)}. Check their templates, and that they "
                "have enough examples for --num-fewshot."
            ) from error
    with hosts.together():
        sample_log.write(settings.log_samples, results["samples"])
    return {"tasks": scores_by_task(results), "chat": is_chat, "lm_eval_version": lm_eval.__version__}


def _check_template(settings: EvalSettings, stored: StoredModel) -> None:
    tokenizer = stored.tokenizer()
    prompting = tokenizer.prompting
    has_template = bool(prompting.chat or prompting.chat_template or tokenizer.own_templates)
    if settings.tasks_are_chats and not has_template:
        raise UserError("--chat needs a chat template, and this model has none. Give a --chat-template.")
    if (
        settings.chat is None
        and not settings.tasks_are_chats
        and has_template
        and prompting.chat is not False
    ):
        say("The prompts are plain text, as is the harness's default. Add --chat to use the chat template.")


def _build(selection: TaskSelection) -> dict[str, dict[str, Any]]:
    """The harness's `tasks` and `groups`, by their names."""
    manager = TaskManager(include_defaults=False)
    manager.task_index.update(selection.index)
    tasks: dict[str, Any] = {}
    groups: dict[str, Any] = {}
    for name in selection.names:
        say(f"Loading the data of {name}.")
        try:
            built = manager.load([name])
        except UserError:
            raise
        except OSError as error:
            raise UserError(
                f"Cannot fetch the data of the task '{name}': {_described(error)}. Check the network, and "
                "for a gated data set HF_TOKEN. A task's relative paths start at the current folder."
            ) from error
        except Exception as error:  # A task's templates and functions can raise anything.
            raise UserError(f"Cannot load the task '{name}': {_described(error)}.") from error
        if repeated := sorted(tasks.keys() & built["tasks"].keys()):
            raise UserError(f"--tasks has '{repeated[0]}' twice, by way of a group or a tag. Give it once.")
        tasks |= built["tasks"]
        groups |= built["groups"]
    return {"tasks": tasks, "groups": groups}


def _set_shots(tasks: dict[str, Any], wanted: int | None) -> None:
    """As the harness's own command does."""
    kept_at_zero = []
    for name, task in tasks.items():
        own = task.get_config("num_fewshot")
        if own == 0 and wanted:
            kept_at_zero.append(name)
        else:
            task.set_config(key="num_fewshot", value=(own or 0) if wanted is None else wanted)
        task.set_fewshot_seed(seed=DEFAULT_OTHER_SEED)
    if kept_at_zero:
        warn(f"--num-fewshot does not apply to tasks that set it to 0: {', '.join(kept_at_zero)}.")


def _check_generation(tasks: dict[str, Any], stored: StoredModel, max_length: int) -> None:
    generating = {name: task for name, task in tasks.items() if task.OUTPUT_TYPE == "generate_until"}
    for name, task in generating.items():
        sampling_of(name, task.get_config("generation_kwargs") or {}, max_length)
    penalty = stored.source.generation_config.get("repetition_penalty")
    if generating and penalty not in (None, 1):
        warn(
            f"The model's generation_config.json has a repetition penalty of {penalty}, which the harness's "
            "transformers back end would apply. Here, only a task's generation_kwargs count."
        )


def _described(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().removesuffix('.')}"
