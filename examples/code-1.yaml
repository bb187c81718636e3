# Phase 1 of 2: code alone. Make code.jsonl with: tpu-tune data clean YOUR_REPOSITORY --output code.jsonl
model: ibm-granite/granite-3b-code-base-2k
data: code.jsonl
output: runs/code-1
fim_rate: 0.5
seq_len: 2048
schedule: cosine
