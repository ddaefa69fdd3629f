# A folder of meshes on a laptop: 20 minutes on 2 cores, once the meshes are fitted.
data:
  dataset: meshes
  augment: true
model:
  model_type: mlp
training:
  batch_size: 256
  max_it: 60_000
  lr: 2e-3
  lr_warmup: 200
  decay_it: 60_000
  decay_rate: 0.03
  betas: [0.9, 0.95]
  error: mse
  distance_weight: 15
  colour_weight: 8
  material_weight: 8
  grad_clip: 1
  num_workers: 0
  print_every: 1000
  validate_every: 10_000
  visualize_every: 30_000
  checkpoint_every: 5000
  backup_every: 0
