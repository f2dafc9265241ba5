# Written by `autoprec tune`. Commit it: `autoprec check` holds the code to it.
format: 2
model: null
script:
  command:
  - python
  - train.py
  folder: ..
recipe:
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
  autocast_cache: true
  small_updates: null
  fp8: null
  channels_last: false
  compile: false
  fused_optimizer: true
reference:
  precision: fp32
  keep_fp32: []
  loss_scale: null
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
options:
  target: t4
  precision:
  - fp16-mixed
  objective: speed
  compile: false
  tolerance: 0.01
  metric_tolerance: 0.01
  pin: []
  steps: 30
  val_batches: 16
  trial_batch: null
  seed: 0
  trials: 0
  clip_norm: null
  accumulate: 1
  checkpoint: null
hardware:
  name: Tesla T4
  kind: cuda
  label: t4
  compute_capability: '7.5'
  tensor_cores: true
  memory_gib: 16.0
  precisions:
    fp32: unaccelerated
    tf32: unavailable
    bf16-mixed: unaccelerated
    fp16-mixed: accelerated
    fp16-master: accelerated
    bf16-true: unaccelerated
    fp16-true: accelerated
    fp8-mixed: unavailable
  notes:
  - The Tesla T4 has Tensor Cores for fp16 only.
  - 'Native bf16 and TF32 need compute capability 8.0: here bf16 arithmetic is emulated and slower than
    fp32, and there is no TF32.'
numerics: emulated
evidence:
  seeds: 2
  paired_seed: 0
  paired_steps: 30
  soak_steps: 30
  gap: -2.12608e-06
  gap_scatter: null
  gradient_error: 0.000376996
  control_gradient_error: null
  final_loss: 0.915885
  fp32_learns: true
  fp32_initial_loss: 1.47285
  fp32_best_loss: 0.915888
  fp32_final_loss: 0.915888
  fp32_untrained_loss: 1.3787
  metric: null
  fp32_metric: null
  headroom: 17102.5
  lowest_loss_scale: 65536.0
  performance:
    speed_source: estimated
    step_ms: 0.893272
    speedup: 0.840889
    speedup_interval: null
    speedup_range:
    - 0.600635
    - 1.17724
    step_ms_range:
    - 0.595515
    - 1.33991
    estimator: 2
    bound: launch
    memory_bytes: 28388
    memory_source: estimated
    reduced_share: 0.272727
    fits: true
    largest_batch: 65536
summary: 'fp16-mixed is slower than fp32: 0.84x its speed, estimated for the Tesla T4. Still, fp16-mixed
  with 1 fp32 module, fused optimizer passes, in 98% of the memory. The estimate for fp16-mixed ranges
  from 0.60x to 1.18x, so the card must decide: tune again on it, without --target.'
changes:
- '0.0 in fp32 (73.5% of the parameters): without this, overflow in 0.0 (forward, step 1).'
- 'fused optimizer: 1.11x the speed without it (estimated).'
candidates:
- precision: fp32
  status: reference
  reason: as the script is
  changes: []
  performance:
    speed_source: estimated
    step_ms: 0.751142
    speedup: 1.0
    speedup_interval: null
    speedup_range: null
    step_ms_range:
    - 0.500762
    - 1.12671
    estimator: 2
    bound: launch
    memory_bytes: 28896
    memory_source: estimated
    reduced_share: 0.0
    fits: true
    largest_batch: 65536
  gap: null
  gap_scatter: null
  gradient_error: null
  control_gradient_error: null
  headroom: null
  today: true
- precision: fp16-mixed
  status: recommended
  reason: ''
  changes:
  - 1 fp32 module
  - fused optimizer
  performance:
    speed_source: estimated
    step_ms: 0.893272
    speedup: 0.840889
    speedup_interval: null
    speedup_range:
    - 0.600635
    - 1.17724
    step_ms_range:
    - 0.595515
    - 1.33991
    estimator: 2
    bound: launch
    memory_bytes: 28388
    memory_source: estimated
    reduced_share: 0.272727
    fits: true
    largest_batch: 65536
  gap: -2.12608e-06
  gap_scatter: null
  gradient_error: 0.000376996
  control_gradient_error: null
  headroom: 17102.5
versions:
  python: 3.11.7
  torch: 2.13.0+cpu
  cuda: null
  libraries: []
  autoprec: 0.1.0
