"""Measures attention's forward and backward pass on a GPU: cuDNN as we call it, beside two other ways.

The shapes are Llama 3.1 8B's, in bfloat16, with four examples packed into each row.
"""

import functools
import timeit

import jax
import jax.numpy as jnp
import numpy as np

from tpu_tune.ops import attention, cudnn

TOKENS, HEADS, KV_HEADS, HEAD_DIM = 8192, 32, 8, 128


def with_mask_gradient(query, key, value, allowed):
    """A mask that is given as a bias gets a gradient, as every mask does before JAX 0.11.2."""
    bias = jnp.where(allowed, 0, -1e9).astype(query.dtype)[:, None]
    arrays = (x.swapaxes(1, 2) for x in (query, key, value))
    out = jax.nn.dot_product_attention(*arrays, bias, scale=1.0, is_causal=True, implementation="cudnn")
    return out.swapaxes(1, 2)


WAYS = {"cuDNN": cudnn.attention, "cuDNN with a mask gradient": with_mask_gradient, "XLA": attention.attend}


def both_passes(way, arrays, allowed):
    out, backward = jax.vjp(lambda *arrays: way(*arrays, allowed), *arrays)
    return out, *backward(jnp.cos(arrays[0]))


def main():
    print(f"{jax.devices('gpu')[0].device_kind}, JAX {jax.__version__}")
    print("| Row length | Way | ms | Temporary MB | Largest relative error |\n|---|---|---|---|---|")
    random = np.random.default_rng(0)
    for length in (1024, 4096, 8192):
        rows = TOKENS // length
        float32 = [
            jnp.asarray(random.normal(0, 0.3, (rows, heads, length, HEAD_DIM)), jnp.bfloat16).astype("f")
            for heads in (HEADS, KV_HEADS, KV_HEADS)
        ]
        bfloat16 = [array.astype(jnp.bfloat16) for array in float32]
        segments = np.sort(random.integers(0, 4, (rows, length)))
        allowed = jnp.tril(segments[:, :, None] == segments[:, None, :])
        with jax.default_matmul_precision("highest"):
            exact = jax.jit(functools.partial(both_passes, attention.attend))(float32, allowed)
        for name, way in WAYS.items():
            compiled = jax.jit(functools.partial(both_passes, way)).lower(bfloat16, allowed).compile()
            run = functools.partial(compiled, bfloat16, allowed)
            error = max(
                jnp.linalg.norm(ours - theirs) / jnp.linalg.norm(theirs)
                for ours, theirs in zip(run(), exact, strict=True)
            )
            seconds = np.median(
                timeit.repeat(lambda run=run: jax.block_until_ready(run()), number=1, repeat=20)
            )
            megabytes = compiled.memory_analysis().temp_size_in_bytes / 1e6
            print(f"| {length} | {name} | {seconds * 1e3:.2f} | {megabytes:.0f} | {error:.1e} |", flush=True)


if __name__ == "__main__":
    main()
