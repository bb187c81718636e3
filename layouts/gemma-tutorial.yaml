# The five rules in the code of Google's Gemma distributed tuning tutorial. They use the `model` axis
# alone, and need it to divide the number of kv heads.
version: 1
rules:
  'token_embedding/embeddings': [model, null]
  'decoder_block.*attention.*(query|key|value).*kernel': [model, null, null]
  'decoder_block.*attention_output.*kernel': [model, null, null]
  'decoder_block.*ffw_gating.*kernel': [null, model]
  'decoder_block.*ffw_linear.*kernel': [model, null]
