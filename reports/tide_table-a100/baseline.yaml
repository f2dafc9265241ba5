# Written by `autoprec tune`. Commit it: `autoprec check` holds the code to it.
recipe:
  precision: bf16-mixed
  keep_fp32:
  - clock
  loss_scale: null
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
- 'clock in fp32 (no parameters): without this, rounding in clock (forward, step 10).'
- 'fused optimizer: 1.11x the speed without it (estimated).'
summary: 'bf16-mixed is slower than fp32: 0.95x its speed, estimated for the NVIDIA A100-SXM4-40GB. Still, bf16-mixed with 1 fp32 module, fused optimizer passes, in 61% of the memory. The estimate for bf16-mixed ranges from 0.68x to 1.33x, so the card must decide: tune again on it, without --target.'
format: 3
model: ../../suites/cases/tide_table.py
half_only: []
reference:
  precision: fp32
options:
  target: a100
  precision:
  - bf16-mixed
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
  name: NVIDIA A100-SXM4-40GB
  kind: cuda
  label: a100
  compute_capability: '8.0'
  tensor_cores: true
  memory_gib: 40.0
  precisions: {fp32: unaccelerated, tf32: accelerated, bf16-mixed: accelerated, fp16-mixed: accelerated, fp16-master: accelerated, bf16-true: accelerated, fp16-true: accelerated, fp8-mixed: unavailable}
numerics: emulated
evidence:
  seeds: 2
  paired_seed: 0
  paired_steps: 60
  soak_steps: 60
  gap: -3.55006e-05
  gap_scatter: null
  gradient_error: 0.0263817
  control_gradient_error: null
  final_loss: 0.0414368
  fp32_learns: true
  fp32_initial_loss: 0.788009
  fp32_best_loss: 0.0414498
  fp32_final_loss: 0.0414498
  fp32_untrained_loss: 0.818711
  metric: null
  fp32_metric: null
  metrics: []
  evaluates_finitely: null
  headroom: null
  lowest_loss_scale: null
  performance:
    speed_source: estimated
    step_ms: 0.869778
    speedup: 0.949312
    speedup_interval: null
    speedup_range: [0.67808, 1.32904]
    step_ms_range: [0.579852, 1.30467]
    estimator: 3
    bound: launch
    memory_bytes: 32258
    memory_source: estimated
    reduced_share: 0.995261
    fits: true
    largest_batch: 65536
candidates:
- {precision: fp32, status: reference, reason: '', performance: {speed_source: estimated, step_ms: 0.82569, speedup: 1.0, step_ms_range: [0.55046, 1.23854], estimator: 3, bound: launch, memory_bytes: 52868, memory_source: estimated, reduced_share: 0.0, largest_batch: 65536}}
- {precision: bf16-mixed, status: recommended, reason: '', changes: [1 fp32 module, fused optimizer], performance: {speed_source: estimated, step_ms: 0.869778, speedup: 0.949312, speedup_range: [0.67808, 1.32904], step_ms_range: [0.579852, 1.30467], estimator: 3, bound: launch, memory_bytes: 32258, memory_source: estimated, reduced_share: 0.995261, largest_batch: 65536}, gap: -3.55006e-05, gradient_error: 0.0263817}
versions:
  python: 3.11.7
  torch: 2.13.0+cpu
  cuda: null
  libraries: []
  autoprec: 0.1.0
