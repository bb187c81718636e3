# What `make demo` trains. pirate.jsonl is a model-written sample. Paths start at the current folder.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: examples/pirate.jsonl
output: runs/demo
simulate: 4
mesh: fsdp=4
lora_rank: 8
seq_len: 64
batch_size: 4
steps: 16
learning_rate: 2e-3
recompute: none
