# The layout in the printed output of Google's Gemma tutorial, which its published step time belongs to.
rules:
  'token_embedding/embeddings': [null, model]
  'decoder_block.*attention.*(query|key|value).*kernel': [null, model, null]
  'decoder_block.*attention_output.*kernel': [null, null, model]
  'decoder_block.*ffw_gating.*kernel': [model, null]
  'decoder_block.*ffw_linear.*kernel': [null, model]
