# Written by `autoprec tune`. Commit it: `autoprec check` holds the code to it.
format: 1
model: ../../../suites/demo.py
recipe:
  precision: fp16-mixed
  keep_fp32:
  - calibrate.0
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
  precision: []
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
  gap: -0.000112334
  final_loss: 0.753414
  fp32_learns: true
  fp32_initial_loss: 2.30517
  fp32_best_loss: 0.75351
  fp32_final_loss: 0.75351
  metric: null
  fp32_metric: null
  headroom: 5487.25
  lowest_loss_scale: 65536.0
  performance:
    speed_source: estimated
    step_ms: 0.804905
    speedup: 2.12567
    speedup_interval: null
    bound: memory
    memory_bytes: 24701088
    memory_source: estimated
    reduced_share: 0.979785
    fits: true
    largest_batch: 1697005
summary: 'Use fp16-mixed with 1 fp32 module: 2.13x the speed of fp32 and 77% of its memory, estimated
  for the Tesla T4. In fp32 the step is compute-bound; now it is bound by memory traffic.'
changes:
- 'calibrate.0 in fp32 (3.1% of the parameters): without this, overflow in calibrate.0 (forward, step
  1).'
candidates:
- precision: fp32
  status: reference
  reason: ''
  changes: []
  performance:
    speed_source: estimated
    step_ms: 1.71097
    speedup: 1.0
    speedup_interval: null
    bound: compute
    memory_bytes: 32061648
    memory_source: estimated
    reduced_share: 0.0
    fits: true
    largest_batch: 1137972
  gap: null
  headroom: null
- precision: tf32
  status: unavailable
  reason: not on this hardware
  changes: []
  performance: null
  gap: null
  headroom: null
- precision: bf16-mixed
  status: slower
  reason: no native bf16
  changes: []
  performance:
    speed_source: estimated
    step_ms: 2.34506
    speedup: 0.729604
    speedup_interval: null
    bound: compute
    memory_bytes: 24832160
    memory_source: estimated
    reduced_share: 1.0
    fits: true
    largest_batch: 1684076
  gap: null
  headroom: null
- precision: fp16-mixed
  status: recommended
  reason: ''
  changes:
  - 1 fp32 module
  performance:
    speed_source: estimated
    step_ms: 0.804905
    speedup: 2.12567
    speedup_interval: null
    bound: memory
    memory_bytes: 24701088
    memory_source: estimated
    reduced_share: 0.979785
    fits: true
    largest_batch: 1697005
  gap: -0.000112334
  headroom: 5487.25
- precision: fp16-master
  status: failed
  reason: NaN loss at step 1
  changes: []
  performance:
    speed_source: estimated
    step_ms: 0.828733
    speedup: 2.06456
    speedup_interval: null
    bound: memory
    memory_bytes: 22791378
    memory_source: estimated
    reduced_share: 1.0
    fits: true
    largest_batch: 1917866
  gap: null
  headroom: null
- precision: bf16-true
  status: slower
  reason: no native bf16
  changes: []
  performance:
    speed_source: estimated
    step_ms: 2.06323
    speedup: 0.829265
    speedup_interval: null
    bound: compute
    memory_bytes: 16309372
    memory_source: estimated
    reduced_share: 1.0
    fits: true
    largest_batch: 2227734
  gap: null
  headroom: null
- precision: fp16-true
  status: failed
  reason: NaN loss at step 1
  changes: []
  performance:
    speed_source: estimated
    step_ms: 0.568233
    speedup: 3.01103
    speedup_interval: null
    bound: memory
    memory_bytes: 16309378
    memory_source: estimated
    reduced_share: 1.0
    fits: true
    largest_batch: 2227734
  gap: null
  headroom: null
versions:
  python: 3.11.7
  torch: 2.13.0+cpu
  cuda: null
  libraries: []
  autoprec: 0.1.0
