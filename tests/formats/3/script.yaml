# Written by `autoprec tune`. Commit it: `autoprec check` holds the code to it.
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
  half_reduction: false
  cast_inputs: false
changes:
- '0.0 in fp32 (73.5% of the parameters): without this, overflow in 0.0 (forward, step 1).'
- 'fused optimizer: 1.11x the speed without it (estimated).'
summary: 'fp16-mixed is slower than fp32: 0.81x its speed, estimated for the Tesla T4. Still, fp16-mixed with 1 fp32 module, fused optimizer passes, in 98% of the memory. The estimate for fp16-mixed ranges from 0.58x to 1.14x, so the card must decide: tune again on it, without --target.'
format: 3
model: null
script:
  command:
  - python
  - train.py
  folder: ..
calls:
- {module: '', training: true, gradients: true, line: ac15fca3}
half_only: []
sharded: false
reference:
  precision: fp32
options:
  target: t4
  precision:
  - fp16-mixed
  objective: speed
  compile: false
  tolerance: 0.01
  metric_tolerance: 0.01
  steps: 30
  val_batches: 16
  seed: 0
  trials: 0
  accumulate: 1
hardware:
  name: Tesla T4
  kind: cuda
  label: t4
  compute_capability: '7.5'
  tensor_cores: true
  memory_gib: 16.0
  precisions: {fp32: unaccelerated, tf32: unavailable, bf16-mixed: unaccelerated, fp16-mixed: accelerated, fp16-master: accelerated, bf16-true: unaccelerated, fp16-true: accelerated, fp8-mixed: unavailable}
numerics: emulated
evidence:
  seeds: 2
  paired_seed: 0
  paired_steps: 30
  soak_steps: 30
  gap: -2.14748e-06
  gap_scatter: null
  gradient_error: 0.000376976
  control_gradient_error: null
  final_loss: 0.915885
  fp32_learns: true
  fp32_initial_loss: 1.47285
  fp32_best_loss: 0.915888
  fp32_final_loss: 0.915888
  fp32_untrained_loss: 1.3787
  metric: null
  fp32_metric: null
  metrics: []
  evaluates_finitely: null
  headroom: 17102.5
  lowest_loss_scale: 65536.0
  performance:
    speed_source: estimated
    step_ms: 0.922076
    speedup: 0.814621
    speedup_interval: null
    speedup_range: [0.581872, 1.14047]
    step_ms_range: [0.614717, 1.38311]
    estimator: 3
    bound: launch
    memory_bytes: 28388
    memory_source: estimated
    reduced_share: 0.272727
    fits: true
    largest_batch: 65536
candidates:
- {precision: fp32, status: reference, reason: as the script is, performance: {speed_source: estimated, step_ms: 0.751142, speedup: 1.0, step_ms_range: [0.500762, 1.12671], estimator: 3, bound: launch, memory_bytes: 28896, memory_source: estimated, reduced_share: 0.0, largest_batch: 65536}, today: true}
- {precision: fp16-mixed, status: recommended, reason: '', changes: [1 fp32 module, fused optimizer], performance: {speed_source: estimated, step_ms: 0.922076, speedup: 0.814621, speedup_range: [0.581872, 1.14047], step_ms_range: [0.614717, 1.38311], estimator: 3, bound: launch, memory_bytes: 28388, memory_source: estimated, reduced_share: 0.272727, largest_batch: 65536}, gap: -2.14748e-06, gradient_error: 0.000376976, headroom: 17102.5}
versions:
  python: 3.11.7
  torch: 2.13.0+cpu
  cuda: null
  libraries: []
  autoprec: 0.1.0
