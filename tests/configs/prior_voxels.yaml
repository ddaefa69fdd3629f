# prior.yaml with a condition and guidance.
data: {dataset: demo, demo_shapes: 7, num_points: 16}
model:
  head_width: 4
  octaves: 2
  vae: {global_size: 4, global_width: 8, global_blocks: 1, width: 8, blocks: 1, outline_points: 8}
  prior: {global_width: 8, global_blocks: 1, width: 8, blocks: 1, condition: voxels, voxels: 4, code_size: 4}
  sampler: {tolerance: 1e-2, steps: 4, ancestral_steps: 8, batch_size: 3, guidance: 1.5}
training:
  batch_size: 6
  max_it: 12
  optimizer: muon
  vae_steps: 8
  vae_lr: 3e-3
  vae_lr_warmup: 2
  kl_ramp_steps: 4
  lr: 3e-3
  lr_warmup: 1
  global_draws: 2
  num_workers: 0
  picture_size: 16
  print_every: 1
  validate_every: 4
  visualize_every: 8
  checkpoint_every: 3
  speed_test_steps: 4
