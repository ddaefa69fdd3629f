# The demo: a radiance field of a built-in scene, two minutes on 2 cores.
data:
  format: demo
model:
  resolution: 256
  max_cells: 400_000
training:
  batch_size: 4096
  max_it: 1200
  decay_it: 1200
  decay_rate: 0.2
  refine_at: [80, 170, 300, 500, 800]
  survey_rays: 400_000
  validate_every: 400
  visualize_every: 400
  checkpoint_every: 400
