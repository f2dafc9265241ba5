# Written by `autoprec tune`. Commit it: `autoprec check` holds the code to it.
format: 1
model: ../../suites/cases/digits_cnn.py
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
  target: t4
  precision:
  - fp16-mixed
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
  notes:
  - The Tesla T4 has Tensor Cores for fp16 only.
  - 'Native bf16 and TF32 need compute capability 8.0: here bf16 arithmetic is emulated and slower than
    fp32, and there is no TF32.'
numerics: emulated
evidence:
  seeds: 3
  paired_seed: 2
  paired_steps: 60
  soak_steps: 120
  gap: 0.000447876
  final_loss: 0.179538
  fp32_learns: true
  fp32_initial_loss: 2.38134
  fp32_best_loss: 0.178428
  fp32_final_loss: 0.178428
  metric: 0.953125
  fp32_metric: 0.953125
  headroom: 5026.69
  lowest_loss_scale: 65536.0
  performance:
    speed_source: estimated
    step_ms: 0.502
    speedup: 0.557769
    speedup_interval: null
    bound: launch
    memory_bytes: 228452
    memory_source: estimated
    reduced_share: 1.0
    fits: true
    largest_batch: 2451303
summary: 'Use fp16-mixed: 0.56x the speed of fp32 and 63% of its memory, estimated for the Tesla T4. In
  fp32 the step is launch-bound: the GPU waits for Python to hand it small kernels. It passes, but it
  is no faster than fp32 here.'
changes: []
candidates:
- precision: fp32
  status: reference
  reason: ''
  changes: []
  performance:
    speed_source: estimated
    step_ms: 0.28
    speedup: 1.0
    speedup_interval: null
    bound: launch
    memory_bytes: 361168
    memory_source: estimated
    reduced_share: 0.0
    fits: true
    largest_batch: 1415665
  gap: null
  headroom: null
- precision: fp16-mixed
  status: recommended
  reason: ''
  changes: []
  performance:
    speed_source: estimated
    step_ms: 0.502
    speedup: 0.557769
    speedup_interval: null
    bound: launch
    memory_bytes: 228452
    memory_source: estimated
    reduced_share: 1.0
    fits: true
    largest_batch: 2451303
  gap: 0.000447876
  headroom: 5026.69
versions:
  python: 3.11.7
  torch: 2.13.0+cpu
  cuda: null
  libraries: []
  autoprec: 0.1.0
