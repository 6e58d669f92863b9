"""Reads the tagger's CoNLL-U files, and turns their words, characters and tags into numbers."""

import collections
import io
from collections.abc import Iterable
from pathlib import Path

import conllu
import inputs
import numpy as np
from buckets import Example
from conllu.exceptions import ParseException

Sentence = list[tuple[str, str]]
"""Each word, with its UPOS tag."""

PADDING, UNKNOWN = 0, 1
COLUMNS = 10
WORD_LENGTH = 12


def read_sentences(path: Path) -> list[Sentence]:
    text = inputs.read_text(path)
    file = io.StringIO(text)
    try:
        sentences = [words for tokens in conllu.parse_incr(file) if (words := _tagged_words(tokens))]
    except ParseException as error:
        line = text[: file.tell()].rstrip().count("\n") + 1
        inputs.fail(f"{path} is not tagged CoNLL-U, in the sentence that ends at line {line}: {error}")
    if not sentences:
        inputs.fail(f"{path} has no sentences")
    return sentences


def _tagged_words(tokens: conllu.TokenList) -> Sentence:
    words: Sentence = []
    for token in tokens:
        if isinstance(token.get("id"), tuple):  # Ranges (1-2, "don't") and empty nodes (1.1) are not words.
            continue
        # The parser lets these pass, and each would shift or merge what we score.
        number = len(words) + 1
        if len(token) != COLUMNS:
            raise ParseException(f"word {number} has {len(token)} tab-separated columns, not {COLUMNS}")
        if token["id"] != number:
            raise ParseException(
                f"word {number} has the ID {token['id']}; is a word or a blank line missing?"
            )
        if token["upos"].strip() in ("", "_"):
            raise ParseException(f"word {number}, {token['form']!r}, has no UPOS tag in column 4")
        words.append((token["form"], token["upos"].strip()))
    return words


class Vocabulary:
    """The words, characters and tags of the training set."""

    def __init__(self, sentences: list[Sentence]) -> None:
        forms, tags = zip(*(word for sentence in sentences for word in sentence), strict=True)
        self.words = _number_repeated(form.lower() for form in forms)
        self.characters = _number_repeated("".join(forms))
        self.tags = {tag: index for index, tag in enumerate(sorted(set(tags)))}

    def encode(self, sentence: Sentence) -> Example:
        """`[words, 1 + WORD_LENGTH]`: the numbers of each word and its characters. `[words]`: the tags."""
        numbers = np.full((len(sentence), 1 + WORD_LENGTH), PADDING, np.int32)
        for row, (form, _) in zip(numbers, sentence, strict=True):
            row[0] = self.words.get(form.lower(), UNKNOWN)
            if len(form) > WORD_LENGTH:  # A long word's two ends say the most about its class.
                form = form[: WORD_LENGTH // 2] + form[-WORD_LENGTH // 2 :]
            row[1 : 1 + len(form)] = [self.characters.get(character, UNKNOWN) for character in form]
        # No prediction equals -1, so a tag that training never saw counts as a mistake.
        return numbers, np.array([self.tags.get(tag, -1) for _, tag in sentence], np.int32)


def _number_repeated(items: Iterable[str]) -> dict[str, int]:
    """What occurs once stays unknown, so that training also teaches what to do with the unknown."""
    repeated = [item for item, count in collections.Counter(items).items() if count > 1]
    return {item: index for index, item in enumerate(repeated, UNKNOWN + 1)}
