# Written by `autoprec tune`. Commit it: `autoprec check` holds the code to it.
format: 2
model: ../../suites/cases/tide_table.py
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
reference:
  precision: fp32
  keep_fp32: []
  loss_scale: null
  eps: null
  clip_norm: null
  lr_scale: 1.0
  warmup_steps: 0
  amsgrad: false
options:
  target: a100
  precision:
  - bf16-mixed
  objective: speed
  tolerance: 0.01
  metric_tolerance: 0.01
  pin: []
  steps: 60
  val_batches: 16
  seed: 0
  trials: 0
  clip_norm: null
  accumulate: 1
  checkpoint: null
hardware:
  name: NVIDIA A100-SXM4-40GB
  kind: cuda
  label: a100
  compute_capability: '8.0'
  tensor_cores: true
  memory_gib: 40.0
  precisions:
    fp32: unaccelerated
    tf32: accelerated
    bf16-mixed: accelerated
    fp16-mixed: accelerated
    fp16-master: accelerated
    bf16-true: accelerated
    fp16-true: accelerated
  notes:
  - The NVIDIA A100-SXM4-40GB has Tensor Cores for fp16, bf16 and TF32.
numerics: emulated
evidence:
  seeds: 2
  paired_seed: 0
  paired_steps: 60
  soak_steps: 60
  gap: -3.54983e-05
  gap_scatter: null
  gradient_error: 0.0263818
  control_gradient_error: null
  final_loss: 0.0414368
  fp32_learns: true
  fp32_initial_loss: 0.788009
  fp32_best_loss: 0.0414498
  fp32_final_loss: 0.0414498
  fp32_untrained_loss: 0.818711
  metric: null
  fp32_metric: null
  headroom: null
  lowest_loss_scale: null
  performance:
    speed_source: estimated
    step_ms: 0.36
    speedup: 0.694444
    speedup_interval: null
    bound: launch
    memory_bytes: 32258
    memory_source: estimated
    reduced_share: 0.995261
    fits: true
    largest_batch: 108134010
summary: 'bf16-mixed is slower than fp32: 0.69x its speed, estimated for the NVIDIA A100-SXM4-40GB. Still,
  bf16-mixed with 1 fp32 module passes, in 61% of the memory.'
changes:
- 'clock in fp32 (no parameters): without this, rounding in clock (forward, step 10).'
candidates:
- precision: fp32
  status: reference
  reason: ''
  changes: []
  performance:
    speed_source: estimated
    step_ms: 0.25
    speedup: 1.0
    speedup_interval: null
    bound: launch
    memory_bytes: 52868
    memory_source: estimated
    reduced_share: 0.0
    fits: true
    largest_batch: 55056035
  gap: null
  gap_scatter: null
  gradient_error: null
  control_gradient_error: null
  headroom: null
- precision: bf16-mixed
  status: recommended
  reason: ''
  changes:
  - 1 fp32 module
  performance:
    speed_source: estimated
    step_ms: 0.36
    speedup: 0.694444
    speedup_interval: null
    bound: launch
    memory_bytes: 32258
    memory_source: estimated
    reduced_share: 0.995261
    fits: true
    largest_batch: 108134010
  gap: -3.54983e-05
  gap_scatter: null
  gradient_error: 0.0263818
  control_gradient_error: null
  headroom: null
versions:
  python: 3.11.7
  torch: 2.13.0+cpu
  cuda: null
  libraries: []
  autoprec: 0.1.0
