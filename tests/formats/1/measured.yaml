# Written by `autoprec tune`. Commit it: `autoprec check` holds the code to it.
format: 1
model: ../../../suites/pretrained/minilm.py
recipe:
  precision: bf16-mixed
  keep_fp32: []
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
  target: null
  precision: []
  objective: speed
  tolerance: 0.01
  metric_tolerance: 0.01
  pin: []
  steps: 20
  val_batches: 16
  seed: 0
  trials: 0
  clip_norm: null
  accumulate: 1
  checkpoint: null
hardware:
  name: AMD EPYC
  kind: cpu
  label: cpu
  compute_capability: null
  tensor_cores: false
  memory_gib: null
  precisions:
    fp32: unaccelerated
    tf32: unavailable
    bf16-mixed: accelerated
    fp16-mixed: unaccelerated
    fp16-master: unaccelerated
    bf16-true: accelerated
    fp16-true: unaccelerated
  notes:
  - This CPU has bf16 units (AVX512-BF16).
  - 'This CPU has no fp16 units: fp16 runs, often far slower than fp32.'
numerics: native
evidence:
  seeds: 3
  paired_seed: 2
  paired_steps: 20
  soak_steps: 20
  gap: -7.9067e-05
  final_loss: 1.0137
  fp32_learns: true
  fp32_initial_loss: 1.38557
  fp32_best_loss: 1.01376
  fp32_final_loss: 1.01376
  metric: null
  fp32_metric: null
  headroom: null
  lowest_loss_scale: null
  performance:
    speed_source: measured
    step_ms: 355.547
    speedup: 1.30074
    speedup_interval:
    - 1.13904
    - 1.48539
    bound: null
    memory_bytes: 457210664
    memory_source: counted
    reduced_share: 0.994825
    fits: true
    largest_batch: null
summary: 'Use bf16-mixed: 1.30x the speed of fp32 and 100% of its memory, measured on the AMD EPYC.'
changes: []
candidates:
- precision: fp32
  status: reference
  reason: ''
  changes: []
  performance:
    speed_source: measured
    step_ms: 462.473
    speedup: 1.0
    speedup_interval: null
    bound: null
    memory_bytes: 457210664
    memory_source: counted
    reduced_share: 0.0
    fits: true
    largest_batch: null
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
  status: recommended
  reason: ''
  changes: []
  performance:
    speed_source: measured
    step_ms: 355.547
    speedup: 1.30074
    speedup_interval:
    - 1.13904
    - 1.48539
    bound: null
    memory_bytes: 457210664
    memory_source: counted
    reduced_share: 0.994825
    fits: true
    largest_batch: null
  gap: -7.9067e-05
  headroom: null
- precision: fp16-mixed
  status: slower
  reason: ''
  changes: []
  performance:
    speed_source: measured
    step_ms: 986.222
    speedup: 0.468934
    speedup_interval: null
    bound: null
    memory_bytes: 457210668
    memory_source: counted
    reduced_share: 0.994825
    fits: true
    largest_batch: null
  gap: null
  headroom: null
- precision: fp16-master
  status: slower
  reason: ''
  changes: []
  performance:
    speed_source: measured
    step_ms: 1632.93
    speedup: 0.283218
    speedup_interval: null
    bound: null
    memory_bytes: 502620210
    memory_source: counted
    reduced_share: 0.994825
    fits: true
    largest_batch: null
  gap: null
  headroom: null
- precision: bf16-true
  status: failed
  reason: far behind fp32
  changes: []
  performance:
    speed_source: measured
    step_ms: 200.599
    speedup: 2.30546
    speedup_interval:
    - 1.97057
    - 2.69727
    bound: null
    memory_bytes: 228610822
    memory_source: counted
    reduced_share: 0.994825
    fits: true
    largest_batch: null
  gap: 0.120313
  headroom: null
- precision: fp16-true
  status: slower
  reason: ''
  changes: []
  performance:
    speed_source: measured
    step_ms: 1194.27
    speedup: 0.387243
    speedup_interval: null
    bound: null
    memory_bytes: 228610826
    memory_source: counted
    reduced_share: 0.994825
    fits: true
    largest_batch: null
  gap: null
  headroom: null
versions:
  python: 3.11.7
  torch: 2.13.0+cpu
  cuda: null
  libraries:
  - accelerate==1.16.0
  - transformers==5.27.1
  autoprec: 0.1.0
