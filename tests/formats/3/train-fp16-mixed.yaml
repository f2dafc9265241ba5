# Written by `autoprec run`: its recipe with the repairs. The next run starts from it.
precision: fp16-mixed
keep_fp32:
- '0.0'
loss_scale:
  init: 65536.0
  dynamic: true
  growth_interval: 2000
eps: null
clip_norm: null
lr_scale: 1.0
warmup_steps: 0
amsgrad: false
autocast_cache: false
small_updates: null
fp8: null
channels_last: false
compile: false
fused_optimizer: false
half_reduction: false
cast_inputs: false
