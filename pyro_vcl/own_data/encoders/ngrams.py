"""Text as hashed word and character n-grams, which needs no vocabulary and no download."""

from collections.abc import Sequence
from typing import Any

import numpy as np

MAX_CHARACTERS = 20_000
KINDS: list[dict[str, Any]] = [
    {"analyzer": "word", "ngram_range": (1, 2), "token_pattern": r"\w+"},
    {"analyzer": "char_wb", "ngram_range": (3, 5)},
]


def hashed(texts: Sequence[str], width: int, signed: bool = True) -> np.ndarray:
    """A vector of unit length for each text. With signs, collisions cancel on average."""
    from sklearn.feature_extraction.text import HashingVectorizer  # slow to import
    from sklearn.preprocessing import normalize

    texts, parts = [text[:MAX_CHARACTERS] for text in texts], []
    for kind in KINDS:
        counts = HashingVectorizer(n_features=width, norm=None, alternate_sign=signed, **kind)
        counts = counts.transform(texts)
        counts.data = np.sign(counts.data) * np.log1p(np.abs(counts.data))
        parts.append(normalize(counts))
    return normalize(sum(parts)).toarray()
