# The best field that 2 cores give in half an hour and 4 GB, from photos of up to about 1,000 pixels a side.
data:
  fill_unseen: true
model:
  resolution: 640
  levels: 6
  max_cells: 4_000_000
training:
  batch_size: 12_288
  max_it: 5600
  lr: 0.11
  decay_it: 5600
  decay_rate: 0.05
  refine_at: [110, 230, 400, 650, 1050, 1700, 2600]
  survey_rays: 4_000_000
  keep_weight: 0.03
  diffuse_steps: 400
  robust_steps: 2600
  distortion_weight: 7e-5
  nearness_weight: 5e-4
  recession_weight: 1.2e-3
  density_slope_weight: 2e-4
  colour_slope_weight: 2.5e-5
  validate_every: 0
  visualize_every: 0
