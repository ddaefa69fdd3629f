# A radiance field small enough for tests. It is refined twice, then pruned.
data:
  format: demo
  demo_views: 33
  demo_size: 16
  num_points: 100
model: {resolution: 24, first_resolution: 8, levels: 3, features: 2, hidden: 8}
training:
  batch_size: 192
  max_it: 12
  lr_warmup: 2
  decay_it: 20
  refine_at: [3, 5, 9]
  survey_rays: 2000
  print_every: 1
  validate_every: 4
  visualize_every: 8
  checkpoint_every: 3
  speed_test_steps: 4
