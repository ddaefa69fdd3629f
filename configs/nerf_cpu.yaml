# train_nerf.py: any capture in about ten minutes on 2 cores.
data:
  fill_unseen: true
model:
  resolution: 384
  max_cells: 1_500_000
training:
  batch_size: 8192
  max_it: 3300
  lr: 0.12
  decay_it: 3300
  decay_rate: 0.04
  refine_at: [110, 240, 440, 780, 1400]
  survey_rays: 1_500_000
  keep_weight: 0.03
  diffuse_steps: 440
  robust_steps: 1400
  density_slope_weight: 2e-4
  colour_slope_weight: 1.2e-5
