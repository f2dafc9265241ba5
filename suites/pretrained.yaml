# Fine-tunes of real checkpoints, which download from Hugging Face. Too slow for CI.
defaults: {target: t4, precision: fp16-mixed}
jobs:
  - {model: pretrained/minilm.py, steps: 20}
  - {model: pretrained/flan_t5.py, steps: 12}
