# Phase 2 of 2: goes on from phase 1, with a fifth of the tokens from your prose.txt.
model: runs/code-1
data: [code.jsonl, prose.txt]
data_weights: [0.8, 0.2]
output: runs/code-2
fim_rate: 0.5
seq_len: 2048
schedule: exponential
