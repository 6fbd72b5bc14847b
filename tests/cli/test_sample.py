import re
from pathlib import Path

import numpy as np

import minifw
from minifw.cli._sample import print_sample
from minifw.cli._vocabulary import Characters
from minifw.models import GPT

RUN = Path(__file__).with_name("run_version_1")


def test_caching_and_sliding_give_what_a_growing_context_gives(capsys):
    model = GPT(6, context=5, layers=1, heads=1, width=8)
    for weight in model.parameters():
        minifw.nn.init.normal_(weight)
    print_sample(model, Characters("abcdef"), prompt="ba", tokens=12, temperature=3, seed=1)
    ids, random = [1, 0], np.random.default_rng(1)
    for _ in range(12):
        logits = model(minifw.tensor([ids[-5:]]))[0, -1].detach().double()
        ids.append(int(random.choice(6, p=(logits / 3).softmax(0).numpy())))
    assert len(set(ids)) > 2
    assert capsys.readouterr().out == "".join("abcdef"[index] for index in ids) + "\n"


def test_a_seed_fixes_the_text(command):
    flags = "--tokens", 20, "--temperature", 5, "--device", "cpu"
    first, again, other = (command("sample", RUN, *flags, "--seed", s).out for s in (1, 1, 2))
    assert first == again != other
    assert len(first) == 21


def test_the_speed_goes_to_stderr(command):
    result = command("sample", RUN, "--tokens", 40, "--top-k", 3, "--device", "cpu")
    assert (result.status, len(result.out)) == (0, 41)
    assert re.fullmatch(r"40 tokens in [\d.]+ s: [\d,]+ tokens/s\n", result.err)


def test_an_unknown_character_is_named(command):
    result = command("sample", RUN, "--prompt", "cafe\u0301 Ω", "--device", "cpu")
    assert (result.status, result.out) == (1, "")
    assert "has 'Ω' (U+03A9), which" in result.err


def test_a_folder_without_a_run_is_named(command):
    result = command("sample", "nowhere")
    assert result.status == 1 and "nowhere holds no run" in result.err
