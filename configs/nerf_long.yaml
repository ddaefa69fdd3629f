# train_nerf.py: the best field that 2 cores give in half an hour and about 6 GB.
data:
  fill_unseen: true
model:
  cell_pixels: 1.1
  resolution: 840
  levels: 6
  max_cells: 6_300_000
  features: 12
  hidden: 128
training:
  batch_size: 24_576
  max_it: 5000
  lr: 0.13
  warp_lr_factor: 0.06
  decay_it: 3600
  decay_rate: 0.06
  refine_at: [100, 200, 350, 600, 950, 1450, 2100]
  survey_rays: 5_000_000
  keep_weight: 0.03
  diffuse_steps: 350
  robust_steps: 5000
  specular_regularization_weight: 1e-4
  specular_regularization_scale: 100  # so that highlights cost little
  distortion_weight: 4e-5
  density_slope_weight: 1.1e-4
  colour_slope_weight: 3e-6
  validate_every: 0
  visualize_every: 0
