# Written by `autoprec tune`. Commit it: `autoprec check` holds the code to it.
recipe:
  precision: fp16-mixed
  keep_fp32: []
  loss_scale:
    init: 16384.0
    dynamic: true
    growth_interval: 2000
  eps: null
  clip_norm: null
  lr_scale: 0.03
  warmup_steps: 0
  amsgrad: false
  autocast_cache: true
  small_updates: null
  fp8: null
  channels_last: false
  compile: false
  fused_optimizer: false
changes:
- 'LR x0.03: fp32 diverges with your settings, so the reference has this change too.'
- The loss scale starts at 16384, so that the first steps are not skipped.
summary: 'fp16-mixed is slower than fp32: 0.74x its speed, estimated for the Tesla T4. Still, fp16-mixed with LR x0.03 passes, in 84% of the memory. The estimate for fp16-mixed ranges from 0.53x to 1.04x, so the card must decide: tune again on it, without --target.'
format: 3
model: ../../suites/cases/progression_mlp.py
half_only: []
reference:
  precision: fp32
  lr_scale: 0.03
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
  soak_steps: 60
  gap: 6.11704e-06
  gap_scatter: null
  gradient_error: 0.00149214
  control_gradient_error: null
  final_loss: 0.541236
  fp32_learns: true
  fp32_initial_loss: 1.41636
  fp32_best_loss: 0.52045
  fp32_final_loss: 0.541251
  fp32_untrained_loss: 0.997179
  metric: null
  fp32_metric: null
  metrics: []
  evaluates_finitely: null
  headroom: 15686.6
  lowest_loss_scale: 16384.0
  performance:
    speed_source: estimated
    step_ms: 1.6379
    speedup: 0.742902
    speedup_interval: null
    speedup_range: [0.530644, 1.04006]
    step_ms_range: [1.09194, 2.45686]
    estimator: 3
    bound: launch
    memory_bytes: 38868
    memory_source: estimated
    reduced_share: 1.0
    fits: true
    largest_batch: 65536
candidates:
- {precision: fp32, status: reference, reason: '', changes: [LR x0.03], performance: {speed_source: estimated, step_ms: 1.2168, speedup: 1.0, step_ms_range: [0.811201, 1.8252], estimator: 3, bound: launch, memory_bytes: 46480, memory_source: estimated, reduced_share: 0.0, largest_batch: 65536}}
- {precision: fp16-mixed, status: recommended, reason: '', changes: [LR x0.03], performance: {speed_source: estimated, step_ms: 1.6379, speedup: 0.742902, speedup_range: [0.530644, 1.04006], step_ms_range: [1.09194, 2.45686], estimator: 3, bound: launch, memory_bytes: 38868, memory_source: estimated, reduced_share: 1.0, largest_batch: 65536}, gap: 6.11704e-06, gradient_error: 0.00149214, headroom: 15686.6}
versions:
  python: 3.11.7
  torch: 2.13.0+cpu
  cuda: null
  libraries: []
  autoprec: 0.1.0
