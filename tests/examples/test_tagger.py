"""The tagger example at toy size, and its reading of CoNLL-U."""

import numpy as np
import pytest

from tests.support.example_runs import as_windows_saves_it, error_of, figure, run_example

# isort: split
import treebank


def line(number, form, tag):
    return "\t".join([str(number), form, "_", tag, *"______"]) + "\n"


def made_up_treebank(seed, count):
    """Stems are all but unique, so only the ending tells a word's tag, and only the next word that of "x"."""
    generator, text = np.random.default_rng(seed), ""
    for _ in range(count):
        words = []
        for verb in generator.integers(2, size=generator.integers(1, 6)):
            stem = "".join(generator.choice(list("abcdefhk"), 6))
            words += [("x", "AUX"), (stem + "ing", "VERB")] if verb else [("x", "DET"), (stem + "s", "NOUN")]
        text += "".join(line(number, *word) for number, word in enumerate(words, 1)) + "\n"
    return text


@pytest.mark.slow
def test_it_learns_tags_that_need_the_spelling_and_the_next_word(tmp_path):
    pytest.importorskip("flax.nnx", exc_type=ImportError)
    arguments = ["--features=16", "--epochs=4", "--batch-words=64"]
    for seed, (split, count) in enumerate({"train": 100, "dev": 20, "test": 50}.items()):
        (tmp_path / split).write_text(made_up_treebank(seed, count))
        arguments += [f"--{split}", tmp_path / split]
    words = len((tmp_path / "test").read_text().split()) // 10
    with (tmp_path / "test").open("a") as file:  # As many words again, with a tag that it cannot know.
        file.write((line(1, "!", "INTJ") + "\n") * words)
    output = run_example("tagger", *arguments)
    assert figure(output, "dev UPOS accuracy") > 90  # It is 100, and 75 at best without the next word.
    assert output.splitlines()[-1].startswith("test UPOS accuracy: ")
    assert 45 < figure(output, "test UPOS accuracy") <= 50


def test_only_words_are_read_however_the_file_was_saved(tmp_path):
    text = (
        "# newdoc\n\n# text = Don't #\n"
        + line("1-2", "Don't", "_")
        + line(1, "Do", "AUX")
        + line(2, "n't", "PART")
        + line(2.1, "go", "_")
        + line(3, "#", "SYM")
        + "\n"
        + line(1, "10 000 €", "NUM")
    )
    expected = [[("Do", "AUX"), ("n't", "PART"), ("#", "SYM")], [("10 000 €", "NUM")]]
    for content in (text.encode(), text.rstrip().encode(), as_windows_saves_it(text)):
        (tmp_path / "file").write_bytes(content)
        assert treebank.read_sentences(tmp_path / "file") == expected


def test_rare_words_are_unknown_and_long_ones_keep_both_ends():
    vocabulary = treebank.Vocabulary([[("ab", "X"), ("Ab", "Y"), ("a", "X")]])
    numbers, tags = vocabulary.encode([("AB", "Y"), ("a" * 6 + "?" * 50 + "b" * 6, "Z"), ("a", "X")])
    assert numbers.tolist() == [[2, 1, 1] + [0] * 10, [1] + [2] * 6 + [3] * 6, [1, 2] + [0] * 11]
    assert tags.tolist() == [1, -1, 0]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("2\tcut\tcut\tVE", "word 2 has 4 tab-separated columns"),
        (line(2, "a", "DET").replace("\t", " "), "tabs"),
        (line("two", "a", "DET"), "'two' is not a valid ID"),
        (line(1, "a", "DET"), "a blank line missing"),
        (line(2, "a", "_"), "word 2, 'a', has no UPOS tag"),
    ],
)
def test_a_bad_sentence_gets_a_one_line_error(tmp_path, content, cause):
    good = line(1, "Yes", "INTJ")
    (tmp_path / "file").write_text(f"{good}\n{good}{content.rstrip()}\n\n{good}")
    error = error_of(treebank.read_sentences, tmp_path / "file")
    assert f"{tmp_path / 'file'} is not tagged CoNLL-U, in the sentence that ends at line 4" in error
    assert cause in error


def test_a_file_of_comments_is_refused(tmp_path):
    (tmp_path / "file").write_text("# text = Yes\n")
    assert "has no sentences" in error_of(treebank.read_sentences, tmp_path / "file")
