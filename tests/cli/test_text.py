import random
import re
import tracemalloc
import unicodedata

import numpy as np
import pytest

from minifw.cli import _text, _vocabulary
from minifw.cli._corpus import IGNORED, Corpus
from minifw.cli._errors import UserError
from minifw.cli._text import Text, normalized, read_text
from minifw.cli._vocabulary import Characters


def corpus_of(content):
    text = Text([content[:50], content[50:]])
    vocabulary = Characters.of(text)
    return Corpus(vocabulary.encode_corpus(text), vocabulary, "text")


def counting(length):
    """A corpus whose ids are their own places."""
    return corpus_of("".join(map(chr, range(1, length + 1))))


@pytest.mark.parametrize(
    ("saved", "encoding"),
    [
        (b"\xef\xbb\xbfcaf\xc3\xa9\r\nbar\r\n", "utf-8"),
        (b"caf\xc3\xa9\rbar\n", "utf-8"),
        ("cafe\u0301\nbar\n".encode(), "utf-8"),
        (b"caf\xe9\r\nbar\r\n", "cp1252"),
        ("café\r\nbar\r\n".encode("utf-16"), "utf-16"),
        ("\ufeffcafé\r\nbar\r\n".encode("utf-16-be"), "utf-16-be"),
    ],
)
def test_marks_line_ends_and_split_accents_change_nothing(saved, encoding, text):
    text.write_bytes(saved)
    assert "".join(read_text(text, encoding).pieces()) == "café\nbar\n"
    assert normalized(saved.decode(encoding)) == "café\nbar\n"


@pytest.mark.parametrize("piece", [1, 2, 3, 7])
def test_where_the_pieces_end_changes_nothing(piece, text, monkeypatch):
    # Accents to reorder, Hangul and Tamil letters that compose, and Tibetan that decomposes.
    alphabet = "ae \r\n🙂\u0301\u0323\u0302\u1100\u1161\u11a8\u0bc6\u0bbe\u0f73\ufeff"
    content = "a" + "".join(random.Random(piece).choices(alphabet, k=3000))
    text.write_bytes(content.encode())
    monkeypatch.setattr(_text, "PIECE", piece)
    monkeypatch.setattr(_vocabulary, "PIECE", 20)
    read, whole = (
        read_text(text, "utf-8"),
        unicodedata.normalize("NFC", re.sub("\r\n?", "\n", content)),
    )
    assert ("".join(read.pieces()), len(read)) == (whole, len(whole))
    assert "".join(read.pieces(1000)) == whole[:1000]
    # A stored run on subwords depends on these cuts.
    cuts = re.findall(r".{20,}?(?<=\w)(?=\s)|.+", whole, re.DOTALL)
    assert list(_vocabulary._at_word_ends(read.pieces())) == cuts


def test_a_long_line_with_emoji_takes_about_twice_its_size(text, monkeypatch):
    text.write_text(("cafe\u0301 🙂" + "plain " * 200) * 4000, "utf-8")
    monkeypatch.setattr(_text, "PIECE", 2**13)
    tracemalloc.start()
    read = read_text(text, "utf-8")
    ids = Characters.of(read).encode_corpus(read)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(ids) == 1206 * 4000 and peak < 2.5 * text.stat().st_size


@pytest.mark.parametrize("kinds", [1, 256, 257, 70_000])
def test_ids_spell_the_text(kinds):
    text = "".join(chr(0x10000 + kinds - index) for index in range(kinds)) * 2
    corpus = corpus_of(text)
    assert list(corpus.vocabulary.characters) == sorted(set(text))
    assert corpus.vocabulary.decode(corpus.ids) == text


def test_training_windows_cover_the_training_part_and_no_more():
    inputs, targets = counting(100).training_batch(np.random.default_rng(0), 2000, 8)
    assert (targets == inputs + 1).all() and (np.diff(inputs) == 1).all()
    assert (inputs.min(), targets.max()) == (0, 89)


@pytest.mark.parametrize("length", [11, 90, 100, 330, 1000])
def test_validation_predicts_each_held_out_character_once(length):
    inputs, targets = counting(length).validation_batches(3, 8, 1000)
    used = targets != IGNORED
    assert targets[used].tolist() == list(range(length * 9 // 10 + 1, length))
    assert (inputs[used] == targets[used] - 1).all() and used.any(axis=(1, 2)).all()


def test_a_long_held_out_part_is_sampled_evenly():
    inputs, targets = counting(2010).validation_batches(4, 10, 45)
    assert inputs[0, :, 0].tolist() == [1809, 1859, 1909, 1959]
    assert targets.shape == (1, 4, 10)


@pytest.mark.parametrize("context", [1, 8, 9, 17, 64])
def test_the_shortest_text_accepted_gives_both_kinds_of_batch(context):
    for length in range(1, 100):
        corpus = counting(length)
        if len(corpus.training) > context and len(corpus.held_out) > 1:
            corpus.check_length(context)
        else:
            with pytest.raises(UserError, match="too short"):
                corpus.check_length(context)
