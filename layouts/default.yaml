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
  'decoder_block.*/shared_expert/ffw_gating(_2)?/kernel': [fsdp, model]  # hidden, ffw
  'decoder_block.*/shared_expert/ffw_linear/kernel': [model, fsdp]       # ffw, hidden
  # Latent attention.
  'decoder_block.*/(query|key_value)_down/kernel': [fsdp, model]         # hidden, latent
  'decoder_block.*/(query|key_value)_up/kernel': [model, fsdp, null]     # heads, latent, head_dim
  # Per-layer embeddings.
  'per_layer_embedding/embeddings': [model, fsdp]                        # vocab, all layers' vectors
  'per_layer_embedding/projection/kernel': [fsdp, model]                 # hidden, all layers' vectors
  'decoder_block.*/per_layer_gate/kernel': [fsdp, model]                 # hidden, vector
  'decoder_block.*/per_layer_output/kernel': [model, fsdp]               # vector, hidden
  # Recurrent layers.
  'decoder_block.*/recurrent_(input|gate|strength|step)/kernel': [fsdp, model]  # hidden, channels
  'decoder_block.*/recurrent_output/kernel': [model, fsdp]               # channels, hidden
  'decoder_block.*/convolution/kernel': [model, null]                    # channels, taps
