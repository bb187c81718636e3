# For tpu_tune.MixtureOfExperts in your own Keras model, whatever the layer is called. Add rules for the
# rest of the model to the map. Routers are small and stay whole.
version: 1
adapt: true
rules:
  '.*/experts_(gate|up)': [expert, fsdp, model]   # experts, hidden, width
  '.*/experts_down': [expert, model, fsdp]        # experts, width, hidden
  '.*/shared_(gate|up)': [fsdp, model]
  '.*/shared_down': [model, fsdp]
