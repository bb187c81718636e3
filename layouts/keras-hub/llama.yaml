# For KerasHub's LlamaBackbone and Llama3Backbone. Its kernels have `hidden` first, unlike Gemma's.
version: 1
adapt: true
rules:
  'token_embedding/embeddings': [model, fsdp]                        # vocab, hidden
  'token_embedding/reverse_embeddings': [fsdp, model]                # hidden, vocab
  '.*/self_attention/(query|key|value)/kernel': [fsdp, model, null]  # hidden, heads, head_dim
  '.*/self_attention/attention_output/kernel': [model, null, fsdp]   # heads, head_dim, hidden
  '.*/feedforward_(gate|intermediate)_dense/kernel': [fsdp, model]   # hidden, ffw
  '.*/feedforward_output_dense/kernel': [model, fsdp]                # ffw, hidden
unchecked:
  'token_embedding/embeddings': [null, model]
  'token_embedding/reverse_embeddings': [model, null]
  '.*/self_attention/(query|key|value)/kernel': [model, null, fsdp]
  '.*/self_attention/attention_output/kernel': [null, fsdp, model]
