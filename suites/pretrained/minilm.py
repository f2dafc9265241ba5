"""Fine-tune MiniLM as a four-way topic classifier on short sentences."""

import random

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

NAME = "sentence-transformers/all-MiniLM-L6-v2"
BATCH_SIZE = 8
# The last two subjects of each topic are held out.
TOPICS = [
    [
        "the soup",
        "fresh bread",
        "a pasta recipe",
        "the apple pie",
        "roast chicken",
        "the salad",
        "fried rice",
        "a cheese sandwich",
    ],
    [
        "the football match",
        "a tennis final",
        "the marathon",
        "the hockey team",
        "a golf tournament",
        "the goalkeeper",
        "a basketball game",
        "the cycling race",
    ],
    [
        "the heavy rain",
        "a snow storm",
        "the morning fog",
        "the heat wave",
        "strong wind",
        "the forecast",
        "a thunderstorm",
        "the frost",
    ],
    [
        "the bank loan",
        "a tax bill",
        "the share price",
        "interest rates",
        "the mortgage",
        "a savings account",
        "the pension fund",
        "inflation",
    ],
]
FRAMES = [
    "We talked about {} last night.",
    "Nobody mentioned {}.",
    "My neighbour asked me about {} this morning.",
    "I read a short article on {}.",
]


def _batches(part):
    tok = AutoTokenizer.from_pretrained(NAME)
    rows = [
        (f.format(s), y)
        for y, subjects in enumerate(TOPICS)
        for s in subjects[part]
        for f in FRAMES
    ]
    random.Random(0).shuffle(rows)
    out = []
    for i in range(0, len(rows), BATCH_SIZE):
        text, y = zip(*rows[i : i + BATCH_SIZE], strict=True)
        out.append(
            {**tok(list(text), padding=True, return_tensors="pt"), "labels": torch.tensor(y)}
        )
    return out


def build_model():
    return AutoModelForSequenceClassification.from_pretrained(
        NAME, num_labels=len(TOPICS), dtype=torch.float32
    )


def train_data():
    return _batches(slice(0, 6))


def val_data():
    return _batches(slice(6, 8))


def compute_loss(model, batch):
    return model(**batch).loss


def build_optimizer(model):
    return torch.optim.AdamW(model.parameters(), lr=5e-5)
