# For KerasHub's GemmaBackbone, which is Gemma 1 and 2.
version: 1
adapt: true
rules:
  'token_embedding/embeddings': [model, fsdp]                              # vocab, hidden
  'decoder_block_\d+/attention/(query|key|value)/kernel': [model, fsdp, null]  # heads, hidden, head_dim
  'decoder_block_\d+/attention/attention_output/kernel': [model, null, fsdp]   # heads, head_dim, hidden
  'decoder_block_\d+/ffw_gating(_2)?/kernel': [fsdp, model]                # hidden, ffw
  'decoder_block_\d+/ffw_linear/kernel': [model, fsdp]                     # ffw, hidden
unchecked:
  'token_embedding/embeddings': [null, model]
  'decoder_block_\d+/attention/(query|key|value)/kernel': [null, model, fsdp]
  'decoder_block_\d+/attention/attention_output/kernel': [null, fsdp, model]
