# train_nerf.py: the demo, a radiance field of a built-in scene in two minutes on 2 cores.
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
  diffuse_steps: 170
  robust_steps: 1200  # this and the weights are for the mesh, as the floor's pattern is faint
  recession_weight: 5e-4
  distortion_weight: 7e-6
  nearness_weight: 7e-4
  density_slope_weight: 1e-4
  colour_slope_weight: 1e-5
  specular_regularization_weight: 7e-3
  validate_every: 400
  visualize_every: 400
  checkpoint_every: 400
