# Written by `autoprec tune`. Commit it: `autoprec check` holds the code to it.
recipe:
  precision: fp16-mixed
  keep_fp32: []
  loss_scale:
    init: 281474976710656.0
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
- 'scale 2^48: without this, underflow (backward, step 10).'
- 'fused optimizer: 1.10x the speed without it (estimated).'
summary: 'fp16-mixed is slower than fp32: 0.77x its speed, estimated for the Tesla T4. Still, fp16-mixed with scale 2^48, fused optimizer passes, in 81% of the memory. The estimate for fp16-mixed ranges from 0.55x to 1.08x, so the card must decide: tune again on it, without --target.'
format: 3
model: ../../suites/cases/faint_signal.py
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
  gap: 2.17093e-06
  gap_scatter: null
  gradient_error: 0.000652321
  control_gradient_error: null
  final_loss: 3.08748e-14
  fp32_learns: true
  fp32_initial_loss: 1.79292e-13
  fp32_best_loss: 3.08749e-14
  fp32_final_loss: 3.08749e-14
  fp32_untrained_loss: 1.79361e-13
  metric: null
  fp32_metric: null
  metrics: []
  evaluates_finitely: null
  headroom: 6376.05
  lowest_loss_scale: 281475000000000.0
  performance:
    speed_source: estimated
    step_ms: 0.950866
    speedup: 0.77295
    speedup_interval: null
    speedup_range: [0.552107, 1.08213]
    step_ms_range: [0.633911, 1.4263]
    estimator: 3
    bound: launch
    memory_bytes: 33584
    memory_source: estimated
    reduced_share: 1.0
    fits: true
    largest_batch: 65536
candidates:
- {precision: fp32, status: reference, reason: '', performance: {speed_source: estimated, step_ms: 0.734972, speedup: 1.0, step_ms_range: [0.489981, 1.10246], estimator: 3, bound: launch, memory_bytes: 41656, memory_source: estimated, reduced_share: 0.0, largest_batch: 65536}}
- {precision: fp16-mixed, status: recommended, reason: '', changes: [scale 2^48, fused optimizer], performance: {speed_source: estimated, step_ms: 0.950866, speedup: 0.77295, speedup_range: [0.552107, 1.08213], step_ms_range: [0.633911, 1.4263], estimator: 3, bound: launch, memory_bytes: 33584, memory_source: estimated, reduced_share: 1.0, largest_batch: 65536}, gap: 2.17093e-06, gradient_error: 0.000652321, headroom: 6376.05}
versions:
  python: 3.11.7
  torch: 2.13.0+cpu
  cuda: null
  libraries: []
  autoprec: 0.1.0
