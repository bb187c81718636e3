# For KerasHub's Gemma4Backbone, with or without experts, per-layer embeddings and towers. Routers stay whole.
version: 1
extends: keras-hub/gemma
rules:
  'per_layer_token_embedding/embeddings': [model, fsdp]                            # vocab, layers × width
  'per_layer_model_projection/kernel': [fsdp, model]                               # hidden, layers × width
  'decoder_block_\d+/per_layer_input_gate/kernel': [fsdp, model]                   # hidden, width
  'decoder_block_\d+/per_layer_up_proj/kernel': [model, fsdp]                      # width, hidden
  'decoder_block_\d+/moe_expert_bank/(gate|up)_proj': [expert, fsdp, model]        # experts, hidden, ffw
  'decoder_block_\d+/moe_expert_bank/down_proj': [expert, model, fsdp]             # experts, ffw, hidden
  # The vision tower. Its layers are shaped like the decoder's.
  '(.*/)?position_embedding_table': [null, null, model]                            # x and y, positions, hidden
  'image_encoder/.*/attention/(query|key|value)/dense/kernel': [model, fsdp, null]
  'image_encoder/.*/attention/attention_output/dense/kernel': [model, null, fsdp]
  'image_encoder/.*/ffw_gating(_2)?/dense/kernel': [fsdp, model]
  'image_encoder/.*/ffw_linear/dense/kernel': [model, fsdp]
  # The audio tower. Its convolutions are small and stay whole.
  '(.*/)?conformer_\d+_\w+_(ffw_1|[qkv]_proj|linear_start)_dense/kernel': [fsdp, model]
  '(.*/)?conformer_\d+_\w+_(ffw_2|out_proj|linear_end)_dense/kernel': [model, fsdp]
  '(.*/)?rpe/pos_proj': [fsdp, model]
  # Into and out of both towers.
  '(.*/)?(input_proj|output_proj|vision_input_projection|audio_output_projection)/kernel': [fsdp, model]
unchecked:
  'per_layer_token_embedding/embeddings': [null, model]
  'image_encoder/.*/attention/(query|key|value)/dense/kernel': [null, model, fsdp]
  'image_encoder/.*/attention/attention_output/dense/kernel': [null, fsdp, model]
