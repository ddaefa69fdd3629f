# A radiance field from any capture in about ten minutes on 2 cores. Use data.downscale for photos over 600 pixels.
model:
  resolution: 384
  max_cells: 1_000_000
training:
  batch_size: 4096
  max_it: 4500
  decay_it: 4500
  refine_at: [150, 320, 600, 1100, 2000]
