# The cases that have a recipe. Their baselines are in reports/, and CI checks them.
defaults: {target: t4, precision: fp16-mixed}
jobs:
  - {model: cases/sensor_events.py}
  - {model: cases/row_encoder.py}
  - {model: cases/survey_weights.py}
  - {model: cases/ticket_router.py}
  - {model: cases/column_reader.py}
  - {model: cases/progression_mlp.py}
  - {model: cases/clinic_scores.py}
  - {model: cases/tide_table.py, target: a100, precision: bf16-mixed}
  - {model: cases/spread_features.py}
  - {model: cases/tone_detector.py}
  - {model: cases/digits_cnn.py}
  - {model: cases/patch_transformer.py}
  - {model: cases/stroke_lstm.py}
  - {model: cases/prototype_votes.py}
  - {model: cases/faint_signal.py}
  - {model: cases/claim_costs.py}
  - {model: cases/power_meter.py}
  - {model: cases/raw_counts.py}
  - {model: cases/next_token.py}
