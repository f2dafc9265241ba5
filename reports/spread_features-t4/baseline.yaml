# Written by `autoprec tune`. Commit it: `autoprec check` holds the code to it.
recipe:
  precision: fp16-mixed
  keep_fp32:
  - trunk.4
  - trunk.6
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
- 'trunk.4, trunk.6 in fp32 (41.7% of the parameters): without this, growth in trunk.6 (forward, step 317).'
- 'fused optimizer: 1.06x the speed without it (estimated).'
summary: 'fp16-mixed is slower than fp32: 0.87x its speed, estimated for the Tesla T4. Still, fp16-mixed with 2 fp32 modules, fused optimizer passes, in 86% of the memory. The estimate for fp16-mixed ranges from 0.62x to 1.22x, so the card must decide: tune again on it, without --target.'
format: 3
model: ../../suites/cases/spread_features.py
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
  soak_steps: 600
  gap: -0.000101075
  gap_scatter: null
  gradient_error: 0.00304646
  control_gradient_error: null
  final_loss: 0.934318
  fp32_learns: true
  fp32_initial_loss: 2.59636
  fp32_best_loss: 0.935466
  fp32_final_loss: 0.935466
  fp32_untrained_loss: 2.30293
  metric: null
  fp32_metric: null
  metrics: []
  evaluates_finitely: null
  headroom: 128.945
  lowest_loss_scale: 65536.0
  performance:
    speed_source: estimated
    step_ms: 2.19203
    speedup: 0.869062
    speedup_interval: null
    speedup_range: [0.620759, 1.21669]
    step_ms_range: [1.46135, 3.28804]
    estimator: 3
    bound: launch
    memory_bytes: 263644
    memory_source: estimated
    reduced_share: 0.537721
    fits: true
    largest_batch: 65536
candidates:
- {precision: fp32, status: reference, reason: '', performance: {speed_source: estimated, step_ms: 1.90501, speedup: 1.0, step_ms_range: [1.27, 2.85751], estimator: 3, bound: launch, memory_bytes: 307580, memory_source: estimated, reduced_share: 0.0, largest_batch: 65536}}
- {precision: fp16-mixed, status: recommended, reason: '', changes: [2 fp32 modules, fused optimizer], performance: {speed_source: estimated, step_ms: 2.19203, speedup: 0.869062, speedup_range: [0.620759, 1.21669], step_ms_range: [1.46135, 3.28804], estimator: 3, bound: launch, memory_bytes: 263644, memory_source: estimated, reduced_share: 0.537721, largest_batch: 65536}, gap: -0.000101075, gradient_error: 0.00304646, headroom: 128.945}
versions:
  python: 3.11.7
  torch: 2.13.0+cpu
  cuda: null
  libraries: []
  autoprec: 0.1.0
