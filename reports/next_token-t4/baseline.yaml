# Written by `autoprec tune`. Commit it: `autoprec check` holds the code to it.
recipe:
  precision: fp16-mixed
  keep_fp32: []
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
changes:
- 'fused optimizer: 1.05x the speed without it (estimated).'
summary: 'fp16-mixed is slower than fp32: 0.83x its speed, estimated for the Tesla T4. Still, fp16-mixed with fused optimizer passes, in 71% of the memory. The estimate for fp16-mixed ranges from 0.59x to 1.16x, so the card must decide: tune again on it, without --target.'
format: 3
model: ../../suites/cases/next_token.py
half_only: []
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
  steps: 60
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
  paired_steps: 60
  soak_steps: 120
  gap: -4.20248e-05
  gap_scatter: null
  gradient_error: 0.00247069
  control_gradient_error: null
  final_loss: 0.398237
  fp32_learns: true
  fp32_initial_loss: 2.84687
  fp32_best_loss: 0.398281
  fp32_final_loss: 0.398281
  fp32_untrained_loss: 2.58025
  metric: null
  fp32_metric: null
  metrics: []
  evaluates_finitely: null
  headroom: 809.316
  lowest_loss_scale: 65536.0
  performance:
    speed_source: estimated
    step_ms: 1.89971
    speedup: 0.830064
    speedup_interval: null
    speedup_range: [0.592903, 1.16209]
    step_ms_range: [1.26648, 2.84957]
    estimator: 3
    bound: launch
    memory_bytes: 280986
    memory_source: estimated
    reduced_share: 1.0
    fits: true
    largest_batch: 65536
candidates:
- {precision: fp32, status: reference, reason: '', performance: {speed_source: estimated, step_ms: 1.57688, speedup: 1.0, step_ms_range: [1.05126, 2.36533], estimator: 3, bound: launch, memory_bytes: 393596, memory_source: estimated, reduced_share: 0.0, largest_batch: 65536}}
- {precision: fp16-mixed, status: recommended, reason: '', changes: [fused optimizer], performance: {speed_source: estimated, step_ms: 1.89971, speedup: 0.830064, speedup_range: [0.592903, 1.16209], step_ms_range: [1.26648, 2.84957], estimator: 3, bound: launch, memory_bytes: 280986, memory_source: estimated, reduced_share: 1.0, largest_batch: 65536}, gap: -4.20248e-05, gradient_error: 0.00247069, headroom: 809.316}
versions:
  python: 3.11.7
  torch: 2.13.0+cpu
  cuda: null
  libraries: []
  autoprec: 0.1.0
