# The demo: the fast model on built-in scenes, two minutes on 2 cores.
data:
  dataset: demo
  demo_scenes: 500
  image_size: [48, 48]
  num_input_views: 4
  num_target_views: 4
  num_points: 9216
model:
  model_type: fast
  args:
    dim: 128
    heads: 4
    encoder_blocks: 2
    decoder_blocks: 2
    dropout: 0
    se3: 16
    so3: 0
    so2: 16
training:
  batch_size: 4
  max_it: 1000
  lr: 3e-3
  lr_warmup: 50
  decay_it: 1000
  decay_rate: 0.15
  muon: true
  num_workers: 0
  validate_every: 500
  visualize_every: 500
  checkpoint_every: 250
  backup_every: 0
