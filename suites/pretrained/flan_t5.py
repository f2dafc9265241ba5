"""Fine-tune FLAN-T5 small on a few short instruction/answer pairs."""

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

NAME = "google/flan-t5-small"
BATCH_SIZE = 4
# (English, German); every fourth pair is held out.
PAIRS = [
    ("The train leaves at seven in the morning.", "Der Zug fährt um sieben Uhr morgens ab."),
    ("She bought fresh bread at the market.", "Sie kaufte frisches Brot auf dem Markt."),
    ("Please close the window.", "Bitte schließe das Fenster."),
    ("The bus leaves at nine in the evening.", "Der Bus fährt um neun Uhr abends ab."),
    ("My brother works in a small hospital.", "Mein Bruder arbeitet in einem kleinen Krankenhaus."),
    ("It rained all day yesterday.", "Gestern hat es den ganzen Tag geregnet."),
    ("The children are playing in the garden.", "Die Kinder spielen im Garten."),
    ("He bought fresh fish at the market.", "Er kaufte frischen Fisch auf dem Markt."),
    ("We are meeting our friends for dinner.", "Wir treffen unsere Freunde zum Abendessen."),
    ("This book is too long for me.", "Dieses Buch ist mir zu lang."),
    ("Where is the nearest station?", "Wo ist der nächste Bahnhof?"),
    ("My sister works in a large school.", "Meine Schwester arbeitet in einer großen Schule."),
    ("I would like a cup of coffee.", "Ich hätte gern eine Tasse Kaffee."),
    ("The museum is closed on Mondays.", "Das Museum ist montags geschlossen."),
    ("Our neighbours have two dogs.", "Unsere Nachbarn haben zwei Hunde."),
    ("Please open the door.", "Bitte öffne die Tür."),
]


def _batches(pairs):
    tok = AutoTokenizer.from_pretrained(NAME)
    out = []
    for i in range(0, len(pairs), BATCH_SIZE):
        src, tgt = zip(*pairs[i : i + BATCH_SIZE], strict=True)
        batch = dict(
            tok(
                ["translate English to German: " + s for s in src],
                padding=True,
                return_tensors="pt",
            )
        )
        labels = tok(list(tgt), padding=True, return_tensors="pt").input_ids
        batch["labels"] = labels.masked_fill(labels == tok.pad_token_id, -100)
        out.append(batch)
    return out


def build_model():
    return AutoModelForSeq2SeqLM.from_pretrained(NAME, dtype=torch.float32)


def train_data():
    return _batches([p for i, p in enumerate(PAIRS) if i % 4 != 3])


def val_data():
    return _batches(PAIRS[3::4])


def compute_loss(model, batch):
    return model(**batch, use_cache=False).loss


def build_optimizer(model):
    return torch.optim.AdamW(model.parameters(), lr=5e-5)
