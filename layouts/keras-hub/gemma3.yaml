# For KerasHub's Gemma3Backbone, with or without its vision encoder.
version: 1
extends: keras-hub/gemma
rules:
  'image_encoder/.*/((query|key|value)_proj|mlp_dense_1)/kernel': [fsdp, model]
  'image_encoder/.*/(out_proj|mlp_dense_2)/kernel': [model, fsdp]
  'image_encoder/.*/position_embedding/embeddings': [null, model]
  'image_encoder/.*/embedding_conv/kernel': [null, null, null, model]
  'vision_output_encoder/vision_input_projection/kernel': [fsdp, model]
