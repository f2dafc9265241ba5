import shlex

import pytest

from autoprec.core.errors import AutoprecError
from autoprec.core.secrets import hidden, redacted, revealed

SHAPED = "hf_" + "madeup" * 6


@pytest.mark.parametrize(
    "line",
    [
        "--token=madeup",
        "--hub_token madeup",
        "--api-key madeup1 --apiKey madeup2",
        "--password 'made up, madeup'",
        "+wandb.api_key=madeup",
        "--opts WANDB.TOKEN madeup1 api_key madeup2",
        "--then 'python upload.py --token madeup'",
        "--db postgres://me:madeup@x@host/db",
        "--dsn 'host=db password=madeup'",
        "--url 'https://host/data?format=csv&access_token=madeup'",
        """--settings '{"lr": 1, "client_secret": "madeup"}'""",
        "--header 'Authorization: Bearer madeup'",
        f"--from https://{SHAPED}@host/x {SHAPED}",
    ],
)
def test_a_secret_is_hidden_and_comes_back_from_the_environment(line, monkeypatch):
    command = ("python", "train.py", *shlex.split(line), "--lr", "3")
    words, values = hidden(command)
    assert "madeup" not in " ".join(words)
    assert (words[-2:], hidden(words)) == (("--lr", "3"), (words, {}))
    with pytest.raises(AutoprecError, match=next(iter(values))):
        revealed(words)
    assert "madeup" not in redacted(f"Namespace({list(values.values())})", command)
    for name, value in values.items():
        monkeypatch.setenv(name, value)
    assert revealed(words) == command


@pytest.mark.parametrize(
    "line",
    [
        "--max_tokens=77 --max_token 512 --tokenizer gpt2",
        "--eos_token '</s>' --placeholder_token=<cat> --pad-token [PAD]",
        "--use_auth_token --lr 3 --use_auth_token True",
        "--token_file ~/.token --text_key caption --key image --two_pass fast --mode auth train",
        "--data https://me@host:8080/sk-learn-models-and-their-data-sets",
    ],
)
def test_ordinary_arguments_stay(line):
    assert hidden(command := tuple(shlex.split(line))) == (command, {})


def test_text_loses_known_shapes_and_the_environment_s_secrets(monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "0a1b2c3d")
    text = f"401 for 0a1b2c3d and {SHAPED} at redis://:madeup@host, login(password='madeup')"
    assert redacted(text) == "401 for *** and *** at redis://:***@host, login(password='***')"
