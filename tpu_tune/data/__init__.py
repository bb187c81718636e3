"""From data files to packed batches of tokens. Nothing here imports JAX.

Each folder imports only from those below it:

    inspection.py  `data inspect`
    cleaning/      `data clean`: filtering, deduplication, decontamination and redaction
    batching/      the `Corpus`, packing, and the batch of each step
    tokenization/  rows to tokens and labels, which are cached
    chat/          chat templates and loss masks
    sources/       a name in `--data` to its files
    formats/       dataset formats: what the columns mean
    readers/       file formats: bytes to rows
"""
