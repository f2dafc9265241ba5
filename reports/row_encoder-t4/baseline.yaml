# Written by `autoprec tune`. Commit it: `autoprec check` holds the code to it.
recipe:
  precision: fp16-mixed
  keep_fp32:
  - layers.1.ff.down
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
- 'layers.1.ff.down in fp32 (13.3% of the parameters): without this, overflow in layers.1.ff.down (forward, step 1).'
- 'fused optimizer: 1.04x the speed without it (estimated).'
summary: 'fp16-mixed is slower than fp32: 0.87x its speed, estimated for the Tesla T4. Still, fp16-mixed with 1 fp32 module, fused optimizer passes, in 82% of the memory. The estimate for fp16-mixed ranges from 0.62x to 1.22x, so the card must decide: tune again on it, without --target.'
format: 3
model: ../../suites/cases/row_encoder.py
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
  gap: -1.52607e-05
  gap_scatter: null
  gradient_error: 0.00506301
  control_gradient_error: null
  final_loss: 0.200882
  fp32_learns: true
  fp32_initial_loss: 2.43987
  fp32_best_loss: 0.201274
  fp32_final_loss: 0.201274
  fp32_untrained_loss: 2.30204
  metric: null
  fp32_metric: null
  metrics: []
  evaluates_finitely: null
  headroom: 4.35764
  lowest_loss_scale: 16384.0
  performance:
    speed_source: estimated
    step_ms: 5.37665
    speedup: 0.874821
    speedup_interval: null
    speedup_range: [0.624872, 1.22475]
    step_ms_range: [3.58443, 8.06497]
    estimator: 3
    bound: launch
    memory_bytes: 1085240
    memory_source: estimated
    reduced_share: 0.845907
    fits: true
    largest_batch: 65536
candidates:
- {precision: fp32, status: reference, reason: '', performance: {speed_source: estimated, step_ms: 4.70361, speedup: 1.0, step_ms_range: [3.13574, 7.05541], estimator: 3, bound: launch, memory_bytes: 1322548, memory_source: estimated, reduced_share: 0.0, largest_batch: 65536}}
- {precision: fp16-mixed, status: recommended, reason: '', changes: [1 fp32 module, fused optimizer], performance: {speed_source: estimated, step_ms: 5.37665, speedup: 0.874821, speedup_range: [0.624872, 1.22475], step_ms_range: [3.58443, 8.06497], estimator: 3, bound: launch, memory_bytes: 1085240, memory_source: estimated, reduced_share: 0.845907, largest_batch: 65536}, gap: -1.52607e-05, gradient_error: 0.00506301, headroom: 4.35764}
versions:
  python: 3.11.7
  torch: 2.13.0+cpu
  cuda: null
  libraries: []
  autoprec: 0.1.0
