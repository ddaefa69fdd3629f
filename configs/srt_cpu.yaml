# The fast model on MultiShapeNet shards of any image size: ten minutes on 2 cores at 64x64.
data:
  dataset: msn
  num_points: 12800
  image_size: [64, 64]  # only for data.dataset=demo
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
  max_it: 3000
  lr: 3e-3
  lr_warmup: 50
  decay_it: 3000
  decay_rate: 0.1
  muon: true
  num_workers: 0
  validate_every: 1000
  visualize_every: 1000
  backup_every: 0
