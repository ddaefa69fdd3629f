# train_lvsm.py: the decoder-only LVSM at its paper's size, on RealEstate10K, for GPUs. Untuned.
#
#                                     the paper's recipe            this one
# batch                               512                           64
# rate after the warm-up              cosine                        exponential, to a fiftieth
# AdamW's second beta, weight decay   0.95, 0.05                    0.999, 0.01
# perceptual loss                     VGG19's features              LPIPS
# blocks                              scaled weights, no biases     start as the identity, with biases
# scale of a clip                     by its farthest camera        its inputs are 1 apart
# targets in training                 may be inputs                 lie between the inputs
data:
  dataset: re10k
  image_size: [256, 256]
  num_input_views: 2
  num_target_views: 6
  frame_gap: [25, 192]
  num_points: 6144  # that a validation scores; training takes whole targets
  eval_index: null  # pixelSplat's evaluation_index_re10k.json, for scores on its frames
model:
  model_type: lvsm
  camera_encoding: plucker
  args:
    dim: 768
    heads: 12
    decoder_blocks: 24
    mlp_ratio: 4
    dropout: 0
    se3: 32  # these three matter only to gta and prope
    so3: 0
    so2: 32
    patch_size: 8
    camera_distance: 1  # clips are scaled to it
training:
  batch_size: 64
  micro_batch_size: 1
  max_it: 100_000
  lr: 4e-4
  lr_warmup: 3000
  decay_it: 100_000
  decay_rate: 0.02
  perceptual_weight: 0.5
  grad_clip: 1.0
  max_bad_records: 100
  max_eval: 512
