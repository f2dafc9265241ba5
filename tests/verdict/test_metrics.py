import math

import pytest

from autoprec.verdict.metrics import is_higher_better, meant_by, readings_in


@pytest.mark.parametrize(
    ("line", "wanted"),
    [
        ("step 250: train loss 1.9, val loss 2.07", {"train loss": 1.9, "val loss": 2.07}),
        ("{'eval_loss': '0.51', 'eval_f1': 0.8}", {"eval_loss": 0.51, "eval_f1": 0.8}),
        ("Test set: Average loss: 0.05, Accuracy: 9827/10000 (98%)", {"Test Accuracy": 0.9827}),
        ("| valid loss  5.54 | valid ppl   254.68", {"valid ppl": 254.68}),
        ("\x1b[32mval/acc\x1b[0m=tensor(0.91) lr=3e-04", {"val/acc": 0.91}),
        ("mse: np.float32(1.5e-06)", {"mse": 1.5e-6}),
        ("the return is -1,204.5", {"the return": -1204.5}),
        ("BLEU-4 = 94.00\tacc@1 0.985", {"BLEU-4": 94.0, "acc@1": 0.985}),
        (" * Acc@1 76.1 Acc@5 92.9", {"Acc@1": 76.1, "Acc@5": 92.9}),
    ],
)
def test_numbers_are_read_by_the_words_before_them(line, wanted):
    assert wanted.items() <= {name: value for name, value, _ in readings_in(line)}.items()


def test_a_reading_knows_its_last_digit_and_may_be_nan():
    rounded, broken = readings_in("acc 91.25 loss nan")
    assert (rounded.resolution, math.isnan(broken.value)) == (0.01, True)


@pytest.mark.parametrize(
    ("wanted", "meant"),
    [
        ("Val Acc", ["val_acc"]),
        ("loss", ["loss"]),
        ("acc", ["train acc", "val_acc"]),
        ("f1", ["eval/f1"]),
        ("bleu", []),
    ],
)
def test_a_name_means_those_that_fit_it_best(wanted, meant):
    assert meant_by(wanted, ["train acc", "val_acc", "loss", "val loss", "eval/f1"]) == meant


def test_only_the_usual_names_have_a_direction():
    names = ["eval_rougeL", "val/wer", "eval_runtime", "eval_samples_per_second"]
    assert list(map(is_higher_better, names)) == [True, False, None, None]
