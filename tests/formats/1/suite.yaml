defaults: {target: t4, steps: 100}
jobs:
  - {model: ../../../suites/demo.py}
  - {name: text, model: ../../../suites/pretrained/minilm.py, precision: [fp16-mixed], tolerance: 2%, pin: lr}
