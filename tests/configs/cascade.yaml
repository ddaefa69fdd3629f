# A cascade small enough for tests.
data:
  dataset: captures
  crop_size: 16
  film_frames: 6
model:
  args: {channels: 4, planes: 12, candidates: 3}
training:
  batch_size: 4
  max_it: 6
  lr: 1e-3
  lr_warmup: 2
  muon: true
  num_workers: 0
  print_every: 1
  validate_every: 0
  visualize_every: 0
