"""Every setting, declared once. A field here is a flag, a YAML key and a Python keyword.

`None` means that the value is worked out from the model, the data or the devices.
"""

import re
from dataclasses import MISSING, dataclass, field
from typing import Any, Literal

from tpu_tune.errors import UserError, suggest

Dtype = Literal["float32", "bfloat16"]
Recompute = Literal["none", "projections", "ffw", "matmuls", "full"]
Narrow = Literal["fp8", "int8"]
Exchange = Literal["all_to_all", "gather", "two_level"]
MeshShape = dict[str, int]
Step = int | Literal["best"]
Simulation = int | str
"""A number of plain CPU devices, or the name of a TPU slice."""
TRACKERS = {"tensorboard": "tensorboardX", "wandb": "wandb"}
"""Each is also the name of the extra that brings its library."""


class Duration(str):
    """Such as 8h, 90m or 1h30m."""

    @property
    def seconds(self) -> float:
        return sum(
            float(n) * {"d": 86400, "h": 3600, "m": 60, "s": 1}[u]
            for n, u in re.findall(r"([\d.]+)(\w)", self)
        )


class Sources(tuple[str, ...]):
    """Names of data. Its flag is repeated for several, since a path may hold any separator."""


_DATA = (
    "A file (JSON Lines, JSON, CSV, TSV, Parquet, text or code, also gzipped), a folder, a glob, gs://..., "
    "tfds:NAME:SPLIT or hf:NAME:SPLIT. Repeat it to mix several."
)
_ENCODING = "Of files without a byte-order mark, such as cp1252. Default: UTF-8."
_WEIGHTS = "Each source's share of the tokens, such as 0.8,0.2. Default: each once an epoch."
_DROP_ROUTER_BIAS = (
    "Write a run with --router-bias-rate without its bias. Some tokens then get other experts."
)
_MODEL = (
    "A Hugging Face id, a KerasHub preset, a kaggle:// handle, or the folder of a model, an adapter or a run."
)


def _setting(default: Any, help: str, **limits: float) -> Any:
    """`limits` may hold `at_least`, `above`, `below` and `at_most`."""
    return field(default=default, metadata={"help": help, "limits": limits})


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    model: str = _setting(MISSING, _MODEL)
    checkpoint: Step | None = _setting(None, "When --model is a run: a step, or best. Default: the last.")
    dtype: Dtype | None = _setting(None, "Compute type. Default: bfloat16 on accelerators, float32 on CPU.")
    mesh: MeshShape | None = _setting(
        None,
        "Sizes of the axes batch, expert, stage, fsdp, seq and model, such as fsdp=2,model=4. Default: "
        "chosen for you.",
    )
    use_ema: bool = _setting(False, "When --model is a run with --ema: take its averaged weights.")
    quantize: Literal["int8", "int4", "none"] | None = _setting(
        None, "Store the blocks' frozen kernels in fewer bits. Default: as the run did, or none."
    )
    layout: str = _setting("default", "A shipped layout's name, or a YAML file of sharding rules.")


@dataclass(frozen=True, kw_only=True)
class HostSettings:
    coordinator: str | None = _setting(
        None, "HOST:PORT of process 0. A Cloud TPU slice needs none of these three."
    )
    num_processes: int | None = _setting(None, "The processes that work together.", at_least=1)
    process_id: int | None = _setting(None, "Which of them this is, from 0.", at_least=0)


@dataclass(frozen=True, kw_only=True)
class LoadSettings(HostSettings, ModelSettings):
    device: Literal["auto", "tpu", "gpu", "cpu"] = _setting(
        "auto", "Where to run. A device that is asked for and missing is an error."
    )
    simulate: Simulation | None = _setting(
        None,
        "Run on the CPU: the program of a TPU slice such as v5e-8, or a number of plain devices in each "
        "process.",
    )


@dataclass(frozen=True, kw_only=True)
class MethodSettings:
    method: Literal["lora", "full"] = _setting("lora", "Train low-rank adapters, or every weight.")
    lora_rank: int | None = _setting(None, "Rank of the adapters. Default: 16.", at_least=1, at_most=2**14)
    lora_alpha: float | None = _setting(
        None, "Adapters are scaled by alpha / rank. Default: twice the rank.", above=0
    )
    lora_targets: tuple[str, ...] | None = _setting(
        None, "Kernels that get adapters, such as query,value. Default: all."
    )
    balance_weight: float | None = _setting(
        None,
        "Weight of the experts' balance loss. Default: the model's, or 0 with a router bias.",
        at_least=0,
    )
    router_z_weight: float | None = _setting(None, "Weight of the router's z-loss. Default: 0.", at_least=0)
    mtp_weight: float | None = _setting(
        None, "Weight of a loss on the token after next, from one more block, such as 0.3.", above=0
    )
    router_bias_rate: float | None = _setting(
        None,
        "Balance the experts by a bias that moves this far a step, such as 0.001. Default: 0.",
        at_least=0,
    )


@dataclass(frozen=True, kw_only=True)
class ColumnSettings:
    text_column: str | None = _setting(None, "The column with text to train on whole.")
    prompt_column: str | None = _setting(None, "The column with prompts, which are not trained.")
    response_column: str | None = _setting(None, "The column with the answers to train.")
    prompt_template: str | None = _setting(None, "Makes the prompt from columns, such as '{title}: {body}'.")

    def __post_init__(self) -> None:
        if self.text_column and (self.prompt_column or self.response_column or self.prompt_template):
            raise UserError("Give --text-column, or a prompt and --response-column, but not both.")
        if self.prompt_column and self.prompt_template:
            raise UserError("Both --prompt-column and --prompt-template are set. Keep one of them.")


@dataclass(frozen=True, kw_only=True)
class ReadSettings(ColumnSettings):
    encoding: str | None = _setting(None, _ENCODING)
    skip_bad_rows: bool = _setting(
        False, "Count and leave out rows that cannot be read, instead of stopping."
    )


@dataclass(frozen=True, kw_only=True)
class ChatSettings:
    system: str | None = _setting(None, "The system message of chats that have none. Default: the run's.")
    chat_template: str | None = _setting(
        None, "A Jinja file, or plain, bare, chatml, gemma, llama2, llama3 or mistral. Default: the model's."
    )


@dataclass(frozen=True, kw_only=True)
class BatchSettings(ChatSettings, ReadSettings):
    seq_len: int | None = _setting(
        None,
        "Tokens in a row. Longer chats are then left out. Default: chosen from the data, to keep them all.",
        at_least=2,
        at_most=2**20,
    )
    packing: bool = _setting(True, "Put several examples in a row. They never attend to each other.")
    pack_len: int | None = _setting(
        None,
        "Fill rows only up to this many tokens, for more steps. Default: less than all for small data.",
        at_least=1,
    )
    fim_rate: float | None = _setting(
        None, "Share of the texts to train as fill-in-the-middle, such as 0.5.", at_least=0, at_most=1
    )
    fim_spm_rate: float | None = _setting(
        None, "Share of those that have the suffix first. Default: 0.5.", at_least=0, at_most=1
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.pack_len and not self.packing:
            raise UserError("--pack-len has no effect with --no-packing. Drop one of them.")
        if self.pack_len and self.seq_len and self.pack_len > self.seq_len:
            raise UserError(f"--pack-len {self.pack_len} is more than a row holds. Lower it, or drop it.")
        if self.fim_spm_rate is not None and not self.fim_rate:
            raise UserError("--fim-spm-rate is a share of --fim-rate. Give that too.")
        weights, data = getattr(self, "data_weights", None), getattr(self, "data", None) or ()
        if weights and not (len(weights) == len(data) > 1):
            raise UserError(
                f"There are {len(weights)} --data-weights for {len(data)} --data. Give two or more sources, "
                "and a weight for each."
            )


@dataclass(frozen=True, kw_only=True)
class StepSettings(BatchSettings):
    batch_size: int | None = _setting(
        None,
        "Rows per step, over all devices. Default: 8 or one for each device, and fewer for small data.",
        at_least=1,
        at_most=2**20,
    )


@dataclass(frozen=True, kw_only=True)
class InspectSettings(BatchSettings):
    model: str = _setting(MISSING, _MODEL)
    data: Sources = _setting(MISSING, _DATA)
    data_weights: tuple[float, ...] | None = _setting(None, _WEIGHTS)
    show: int = _setting(2, "Examples of each source to print.", at_least=0)
    seed: int = _setting(0, "Seeds fill-in-the-middle.", at_least=0, below=2**32)


@dataclass(frozen=True, kw_only=True)
class CleanSettings(ReadSettings):
    data: Sources = _setting(MISSING, _DATA)
    output: str = _setting(MISSING, "A new .jsonl file for the rows that are kept.")
    near_duplicates: bool = _setting(True, "Remove rows with a Jaccard similarity of 0.7 to an earlier one.")
    eval_data: Sources | None = _setting(None, "Remove rows that overlap with this data.")
    eval_column: str | None = _setting(None, "The one column of --eval-data to look for.")
    code: bool | None = _setting(None, "Apply the filters for code. Default: to rows that have a path.")
    path_column: str | None = _setting(None, "The column with file names. Default: path, or the like.")
    languages: tuple[str, ...] | None = _setting(None, "Keep only code in these, such as python,go.")
    licenses: tuple[str, ...] | None = _setting(None, "Keep only rows under these, such as mit,apache-2.0.")
    license_column: str | None = _setting(None, "The column with licences. Default: license, or the like.")
    keywords: str | None = _setting(None, "A file with an unwanted word or phrase on each line.")
    keyword_threshold: int | None = _setting(None, "Remove rows with this many. Default: 1.", at_least=1)
    redact: bool = _setting(True, "Replace e-mail addresses, IP addresses, keys and passwords.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.license_column and not self.licenses:
            raise UserError("--license-column needs --licenses, the ones to keep.")
        if self.eval_column and not self.eval_data:
            raise UserError("--eval-column names a column of --eval-data. Give that too.")
        if self.keyword_threshold and not self.keywords:
            raise UserError("--keyword-threshold needs --keywords, a file of them.")
        if self.code is False and (self.languages or self.path_column):
            raise UserError("--languages and --path-column are for code, which --no-code turns off.")


@dataclass(frozen=True, kw_only=True)
class LayoutSettings(MethodSettings, LoadSettings):
    pass


@dataclass(frozen=True, kw_only=True)
class EvalSettings(StepSettings, LoadSettings):
    data: Sources = _setting(MISSING, _DATA)


@dataclass(frozen=True, kw_only=True)
class JobSettings(StepSettings, MethodSettings, LoadSettings):
    """How to train, apart from on what and into which folder."""

    steps: int | None = _setting(None, "Optimizer steps. Give this or --epochs.", at_least=1)
    epochs: float | None = _setting(
        None, "Passes over the data. Default: 1, and more for very small data.", above=0
    )
    learning_rate: float | None = _setting(
        None, "Peak learning rate. Default: 2e-4 for lora, 2e-5 for full.", at_least=0
    )
    schedule: Literal["cosine", "linear", "exponential", "constant"] = _setting(
        "cosine", "How the rate falls after the warm-up, to a tenth of its peak."
    )
    warmup_steps: int | None = _setting(
        None, "Steps to reach the peak rate. Default: 5% of the steps, at most 100.", at_least=0
    )
    weight_decay: float = _setting(0.01, "AdamW's decay. Norms and biases get none.", at_least=0)
    max_grad_norm: float = _setting(1.0, "Clip gradients to this norm; 0 turns clipping off.", at_least=0)
    moments: Dtype = _setting("float32", "Type of Adam's moments. bfloat16 halves their memory.")
    matmul: Narrow | None = _setting(None, "Train with the blocks' matmuls in 8 bits. Default: in --dtype.")
    matmul_tile: int | None = _setting(
        None, "Values that share a scale. Default: 128 for fp8, and all for int8.", at_least=2, at_most=65536
    )
    ema: float | None = _setting(
        None, "Keep an average of the trained weights with this decay a step.", above=0, below=1
    )
    ema_every: int | None = _setting(None, "Steps between updates of that average. Default: 1.", at_least=1)
    microbatch_size: int | None = _setting(
        None, "Rows in one pass; gradients add up to --batch-size. Default: chosen for you.", at_least=1
    )
    recompute: Recompute | None = _setting(
        None, "What the backward pass computes again to save memory. Default: chosen for you."
    )
    virtual_stages: int | None = _setting(
        None, "Separate runs of blocks that each pipeline stage holds. Default: chosen for you.", at_least=1
    )
    pipeline_microbatches: int | None = _setting(
        None, "Parts in which a pass goes through the pipeline. Default: chosen for you.", at_least=1
    )
    exchange: Exchange | None = _setting(None, "How tokens reach their experts. Default: chosen for you.")
    exchange_chunks: int | None = _setting(
        None, "Send tokens to their experts in this many parts. Default: chosen for you.", at_least=1
    )
    seed: int = _setting(
        0, "Seeds the adapters, the eval split and the order of the data.", at_least=0, below=2**32
    )
    migrate_every: int = _setting(
        20, "Steps between chances to move experts to even out the devices; 0 never does.", at_least=0
    )
    checkpoint_every: int = _setting(
        200, "Steps between checkpoints. The last step is always saved.", at_least=1
    )
    checkpoint_minutes: float = _setting(15.0, "Also save after this long without a checkpoint.", above=0)
    keep_checkpoints: int | None = _setting(
        None, "How many of the last to keep, beside the best. Default: 3, or the run's.", at_least=1
    )
    max_time: Duration | None = _setting(None, "Save and stop within this time, such as 8h or 1h30m.")
    trackers: tuple[str, ...] | None = _setting(None, "Also log the metrics to tensorboard, wandb or both.")
    resume_from: str | None = _setting(None, "A run's folder to go on from in --output. It is only read.")
    allow_data_change: bool = _setting(
        False, "Resume from the same weights, moments and step although the data gives other tokens."
    )
    eval_data: Sources | None = _setting(None, "Held-out data, in any form of --data.")
    eval_split: float | None = _setting(
        None, "Hold out this share of the examples in --data, such as 0.05.", above=0, below=1
    )
    eval_every: int | None = _setting(
        None, "Steps between evaluations. Default: only before and after training.", at_least=1
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in set(self.trackers or ()) - set(TRACKERS):
            raise UserError(f"There is no tracker '{name}'. {suggest(name, TRACKERS)}")
        if self.matmul_tile and not self.matmul:
            raise UserError("--matmul-tile is for --matmul fp8 or int8. Give that too.")
        if self.ema_every and not self.ema:
            raise UserError("--ema-every is for --ema. Give that too, such as --ema 0.99.")
        if self.steps and self.epochs:
            raise UserError("Both --steps and --epochs are set. Keep one of them.")
        if self.eval_data and self.eval_split:
            raise UserError("Both --eval-data and --eval-split are set. Keep one of them.")
        if self.eval_every and not (self.eval_data or self.eval_split):
            raise UserError("--eval-every needs something to evaluate. Add --eval-data or --eval-split.")


@dataclass(frozen=True, kw_only=True)
class TrainSettings(JobSettings):
    data: Sources = _setting(MISSING, _DATA)
    data_weights: tuple[float, ...] | None = _setting(None, _WEIGHTS)
    output: str = _setting(MISSING, "The run's folder, or gs://... The same command again resumes there.")
    profile: bool = _setting(False, "Write a trace of a few steps into the run's folder, for XProf.")


@dataclass(frozen=True, kw_only=True)
class PlanSettings(JobSettings):
    tpu: str = _setting(MISSING, "The slice to plan for, such as v5e-8. It need not be here.")
    slices: int = _setting(1, "How many such slices work together.", at_least=1, at_most=64)
    data: Sources | None = _setting(None, "As for train, to get the time of a whole run.")
    data_weights: tuple[float, ...] | None = _setting(None, _WEIGHTS)
    output: str | None = _setting(None, "The run's folder, for the command that is printed.")
    profile: bool = _setting(False, "Add --profile to the command that is printed.")
    compile: bool = _setting(True, "Check the best candidates with the TPU compiler, or by lowering.")
    save_hlo: str | None = _setting(None, "Write the chosen step's optimized HLO text to this file.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.save_hlo and not self.compile:
            raise UserError("--save-hlo needs the compiler, which --no-compile turns off. Drop one of them.")


@dataclass(frozen=True, kw_only=True)
class SamplingSettings:
    max_new_tokens: int = _setting(128, "Stop after this many tokens.", at_least=1)
    temperature: float = _setting(0.0, "0 takes the likeliest token; more is more random.", at_least=0)
    top_p: float = _setting(1.0, "Sample from the likeliest tokens that add up to this.", above=0, at_most=1)
    seed: int = _setting(0, "Seeds the sampling.", at_least=0, below=2**32)
    batch_size: int = _setting(8, "Prompts to complete at once.", at_least=1)
    chat: bool | None = _setting(
        None, "Send the prompt as a chat message. Default: as the model was trained."
    )

    def __post_init__(self) -> None:
        if self.top_p < 1 and self.temperature == 0:
            raise UserError("--top-p has no effect on greedy decoding. Set --temperature above 0 too.")


@dataclass(frozen=True, kw_only=True)
class GenerateSettings(ChatSettings, SamplingSettings, LoadSettings):
    prompt: str | None = _setting(None, "The text to complete or answer.")
    prompts: str | None = _setting(
        None, "A file of prompts: rows as for --data, or .txt with one on each line."
    )
    prompt_column: str | None = _setting(
        None, "The column of --prompts to read. Default: the run's, or prompt."
    )
    prompt_template: str | None = _setting(None, "Makes prompts from columns. Default: the run's.")
    response_column: str | None = _setting(
        None, "The column of --prompts with the right answers. The exact matches are then counted."
    )
    encoding: str | None = _setting(None, _ENCODING)

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.prompt is None) == (self.prompts is None):
            raise UserError("Give either --prompt TEXT or --prompts FILE.")
        if self.chat is False and (self.system or self.chat_template):
            raise UserError("--system and --chat-template have no effect with --no-chat. Drop them.")
        if self.encoding and not self.prompts:
            raise UserError("--encoding is that of --prompts FILE. Give that file too, or drop it.")
        if (self.prompt_column or self.response_column) and not self.prompts:
            name = "--prompt-column" if self.prompt_column else "--response-column"
            raise UserError(f"{name} names a column of --prompts FILE. Give that file too.")


@dataclass(frozen=True, kw_only=True)
class ExportSettings(HostSettings):
    output: str = _setting(MISSING, "A new folder for the exported model.")
    format: Literal["hf", "peft", "keras-hub"] = _setting(
        "hf", "hf: the whole model, merged. peft: the adapters alone. keras-hub: a preset, merged."
    )
    dtype: Literal["float32", "bfloat16", "float16"] | None = _setting(
        None, "Type of the written weights. Default: the source's, or float32 for adapters."
    )
    checkpoint: Step | None = _setting(None, "The step to export, or best. Default: the last.")
    model: str | None = _setting(None, "Where the model that the run started from is now, if it has moved.")
    use_ema: bool = _setting(False, "Export the averaged weights of a run with --ema.")
    base: str | None = _setting(None, "For peft: the base model to name in the adapter. Default: the run's.")
    drop_router_bias: bool = _setting(False, _DROP_ROUTER_BIAS)

    def __post_init__(self) -> None:
        if self.base and self.format != "peft":
            raise UserError("--base names the model under an adapter. Drop it, or add --format peft.")


@dataclass(frozen=True, kw_only=True)
class ReportSettings:
    output: str | None = _setting(None, "The file to write. Default: report.html in the first run's folder.")
    samples: int | None = _setting(
        None, "Examples to complete before and after. Default: 3, if the model and data are here.", at_least=0
    )
    device: Literal["auto", "tpu", "gpu", "cpu"] = _setting(
        "auto", "Where to complete them. The command takes auto as cpu, which leaves the chips to a run."
    )

    def __post_init__(self) -> None:
        if self.output and not self.output.lower().endswith((".html", ".htm")):
            raise UserError(f"--output names the page's file. End it in .html, such as {self.output}.html")


@dataclass(frozen=True, kw_only=True)
class GrowSettings:
    model: str = _setting(MISSING, _MODEL)
    output: str = _setting(MISSING, "A new folder for the grown model.")
    experts: int | None = _setting(None, "Make this many copies of each feed-forward.", at_least=2)
    top_k: int | None = _setting(None, "Experts that each token uses. Default: 2.")
    drop_layers: int | None = _setting(
        None,
        "Join two copies of the model, without the first's last N layers and the second's first N.",
        at_least=0,
    )
    checkpoint: Step | None = _setting(None, "The step of a run, or best. Default: the last.")
    use_ema: bool = _setting(False, "Take the averaged weights of a run with --ema.")
    dtype: Literal["float32", "bfloat16", "float16"] | None = _setting(
        None, "Type of the written weights. Default: the narrowest that rounds nothing."
    )
    seed: int | None = _setting(None, "Seeds the new routers. Default: 0.", at_least=0, below=2**32)
    drop_router_bias: bool = _setting(False, _DROP_ROUTER_BIAS)

    def __post_init__(self) -> None:
        if (self.experts is None) == (self.drop_layers is None):
            raise UserError("Give either --experts N or --drop-layers N.")
        if not self.experts and (self.top_k, self.seed) != (None, None):
            raise UserError("--top-k and --seed are for --experts. Drop them.")


@dataclass(frozen=True, kw_only=True)
class LaunchSettings:
    tpu_name: str | None = _setting(None, "An existing Cloud TPU VM.")
    zone: str | None = _setting(None, "Its zone.")
    project: str | None = _setting(None, "Its project. Default: gcloud's.")
    internal_ip: bool = _setting(False, "Reach its workers by their internal addresses.")
    cache_dir: str | None = _setting(
        None, "The workers' folder for downloads, tokens and compiled programs. Default: their ~/.cache."
    )
    local: int | None = _setting(
        None, "Run this many processes on this machine instead.", at_least=1, at_most=64
    )
    detach: bool = _setting(False, "With --local: return at once, and do not follow the log.")
    dry_run: bool = _setting(False, "Print the commands, and run none.")
    status: bool = _setting(False, "Show each worker's state, and start nothing.")
    logs: bool = _setting(False, "Follow the log until the run ends, and start nothing.")
    stop: bool = _setting(False, "Have the run save and stop.")

    def __post_init__(self) -> None:
        on_tpu = self.tpu_name or self.zone or self.project or self.internal_ip
        if on_tpu if self.local else not (self.tpu_name and self.zone):
            raise UserError("Give either --tpu-name with --zone, or --local N.")
        if self.detach and not self.local:
            raise UserError(
                "--detach is for --local. A launch on a TPU always returns once the run has started."
            )
        if self.cache_dir and "://" in self.cache_dir:
            raise UserError("--cache-dir is a folder on the workers, such as /mnt/disks/data, and no bucket.")
        if self.status + self.logs + self.stop > 1:
            raise UserError("Give one of --status, --logs and --stop at a time.")
