"""Steps compiled for long rows, pipelines and pods, and where the cost model finds each axis a gain."""

import argparse
import statistics
import tempfile
from pathlib import Path

import tpu_tune
from benchmarks.cases import FULL, case
from tpu_tune.config.settings import REQUIRED_AXIS
from tpu_tune.families import known_config
from tpu_tune.model.pipeline import Pipeline
from tpu_tune.planning.hlo import parse_module
from tpu_tune.planning.pricing import price
from tpu_tune.planning.search import ranked
from tpu_tune.sharding.hardware import parse_slice

GRANITE, MIXTRAL = "ibm-granite/granite-34b-code-base-8k", "mistralai/Mixtral-8x7B-v0.1"
PODS = {
    f"{name}-{slices}": {"model": model, "tpu": "v5e-256", "slices": slices, "seq_len": 4096, **FULL}
    for name, model in (("granite", GRANITE), ("mixtral", MIXTRAL))
    for slices in (1, 2)
}
JOBS = {"long": {"model": "llama3.1_8b", "tpu": "v5e-8", "seq_len": 131_072, "batch_size": 1}, **PODS}
PIPELINED = {"tpu": "v5e-8", "seq_len": 4096, "batch_size": 16, "mesh": "batch=2,stage=4"}


def first_choice(job):
    """The cost model's, with its figures, and then compiled."""
    first = tpu_tune.plan(**job, compile=False).candidates[0]
    names = ("mesh", "microbatch_size", "recompute", *REQUIRED_AXIS)
    with tempfile.TemporaryDirectory() as folder:
        hlo = Path(folder) / "step.hlo"
        plan = tpu_tune.plan(**job | {name: first[name] for name in names}, save_hlo=hlo)
        print(
            plan,
            f"The cost model said {first['peak_hbm_gib']:.2f} GiB, {first['step_seconds']:.3g} s.",
            sep="\n",
            flush=True,
        )
        return first, hlo.read_text() if plan.fits else ""


def pipeline_ticks(hlo):
    """The trips of the pipeline's loops, forward and backward."""
    module = parse_module(hlo)
    ops = (op for body in module.computations.values() for op in body.values() if op.opcode == "while")
    return [module.trips(op) for op in ops if op.find(r'op_name="[^"]*/(pipeline)/while"')]


def stages():
    """All stages run one program, and only their layers' windows make them take different branches."""
    for model, more in (("llama3.1_8b", {"mtp_weight": 0.3}), ("gemma3_12b_text", {})):
        first, hlo = first_choice({"model": model, **PIPELINED, **more})
        model_config, pipeline = (
            known_config(model),
            Pipeline(4, first["virtual_stages"], first["pipeline_microbatches"]),
        )
        local = [
            bool(model_config.attentions[layer].window) for layer in pipeline.order(len(model_config.layers))
        ]
        shares = [statistics.mean(local[s * len(local) // 4 :][: len(local) // 4]) for s in range(4)]
        work = [(p.compute + p.kernels) for p in (price(hlo, parse_slice("v5e-8"), s) for s in shares)]
        print(
            f"Ticks: {pipeline_ticks(hlo)}. The stages work for {[round(w, 3) for w in work]} s: the slowest "
            f"is {max(work) / statistics.mean(work) - 1:.1%} over the mean.\n"
        )


def gains():
    """The best step with each axis, over the best without either, by the cost model."""
    for model, tpu, slices, length, rows, more in (
        ("gemma_7b_en", "v5e-8", 1, 2048, 8, {}),
        ("gemma_7b_en", "v5e-8", 1, 256, 8, {}),
        ("llama3.1_8b", "v5e-8", 1, 32_768, 2, {}),
        ("llama3.1_70b", "v6e-64", 1, 1024, 64, {}),
        (GRANITE, "v5e-256", 1, 4096, 256, FULL),
        (GRANITE, "v5e-64", 4, 2048, 256, FULL),
    ):
        job = case(model, tpu, length, rows, **more)
        fitting = [c for c in ranked(job, known_config(model), parse_slice(tpu, slices)) if c.is_safe]
        best = {}
        for c in sorted(fitting, key=lambda c: c.price.seconds):
            used = "+".join(axis for axis in ("seq", "stage") if c.workload.mesh[axis] > 1)
            best.setdefault(used or "neither", f"{c.price.seconds:.3g} s")
        print(f"{model}, {rows} rows of {length} on {slices} × {tpu}: {best}. Chosen: {fitting[0].flags}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=[*JOBS, "stages", "gains"])
    for part in parser.parse_args().parts:
        first_choice(JOBS[part]) if part in JOBS else {"stages": stages, "gains": gains}[part]()


if __name__ == "__main__":
    main()
