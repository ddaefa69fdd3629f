# train_nerf.py: full-size photos, for a GPU with 24 GB or more. Scaled up from nerf_cpu.yaml, and untuned.
data:
  fill_unseen: true
model:
  resolution: 1024
  levels: 7
  max_cells: 16_000_000
  features: 12
  hidden: 128
training:
  batch_size: 65_536
  max_it: 20_000
  decay_it: 20_000
  decay_rate: 0.05
  refine_at: [100, 220, 400, 750, 1400, 2600, 5000, 9000]
  survey_rays: 30_000_000
  diffuse_steps: 400
  robust_steps: 5000
  density_slope_weight: 2e-4
  colour_slope_weight: 1.2e-5
  num_workers: 8
  validate_every: 5000
  visualize_every: 5000
  checkpoint_every: 2500
