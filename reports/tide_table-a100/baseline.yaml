# Written by `autoprec tune`. Commit it: `autoprec check` holds the code to it.
format: 1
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
  seeds: 3
  paired_seed: 2
  paired_steps: 60
  soak_steps: 60
  gap: -3.91653e-05
  final_loss: 0.0420421
  fp32_learns: true
  fp32_initial_loss: 0.760229
  fp32_best_loss: 0.04204
  fp32_final_loss: 0.04204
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
summary: 'Use bf16-mixed with 1 fp32 module: 0.69x the speed of fp32 and 61% of its memory, estimated
  for the NVIDIA A100-SXM4-40GB. In fp32 the step is launch-bound: the GPU waits for Python to hand it
  small kernels. It passes, but it is no faster than fp32 here.'
changes:
- 'clock in fp32 (no parameters): without this, rounding in clock (forward, step 20).'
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
  gap: -3.91653e-05
  headroom: null
versions:
  python: 3.11.7
  torch: 2.13.0+cpu
  cuda: null
  libraries: []
  autoprec: 0.1.0
