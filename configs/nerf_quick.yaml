# A first look at a capture on 2 cores: one minute for an object, two or three for a scene with a background.
model:
  cell_pixels: 1
  resolution: 256
  max_cells: 500_000
training:
  batch_size: 4096
  max_it: 1500
  decay_it: 1500
  decay_rate: 0.2
  refine_at: [80, 170, 320, 600, 1000]
  survey_rays: 500_000
