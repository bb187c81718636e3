# Fits every model on every mesh. `fsdp` splits the hidden dimension; `model` splits heads, the
# feed-forward dimension and the vocabulary; `expert` splits the experts. Norms, biases and routers are
# small and stay whole.
version: 1
adapt: true
rules:
  'token_embedding/embeddings': [model, fsdp]                            # vocab, hidden
  'position_embedding/embeddings': [model, fsdp]                         # positions, hidden
  'token_embedding/reverse_embeddings': [fsdp, model]                    # hidden, vocab
  'decoder_block.*/(query|key|value)/kernel': [model, fsdp, null]        # heads, hidden, head_dim
  'decoder_block.*/attention_output/kernel': [model, null, fsdp]         # heads, head_dim, hidden
  'decoder_block[^/]*/ffw_gating(_2)?/kernel': [fsdp, model]             # hidden, ffw
  'decoder_block[^/]*/ffw_linear/kernel': [model, fsdp]                  # ffw, hidden
  'decoder_block.*/experts/ffw_gating(_2)?/kernel': [expert, fsdp, model]  # experts, hidden, ffw
  'decoder_block.*/experts/ffw_linear/kernel': [expert, model, fsdp]       # experts, ffw, hidden
