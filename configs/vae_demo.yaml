# The demo: built-in furniture, about two minutes on 2 cores.
data:
  dataset: demo
  num_prims: 512
  augment: true
model:
  model_type: mlp
training:
  batch_size: 256
  max_it: 3000
  lr: 2e-3
  lr_warmup: 100
  decay_it: 3000
  decay_rate: 0.05
  betas: [0.9, 0.95]
  error: mse
  distance_weight: 100
  colour_weight: 8
  material_weight: 8
  grad_clip: 1
  num_workers: 0
  print_every: 250
  validate_every: 1000
  visualize_every: 0
  backup_every: 0
  picture_size: 160
