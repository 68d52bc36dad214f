"""The built-in benchmarks' names and classes. Importing this does not import torch."""

DIGITS = tuple("0123456789")
LETTERS = tuple("ABCDEFGHIJ")
USUAL_PAIRS = "0/1,2/3,4/5,6/7,8/9"
PERMUTED = "permuted-mnist"

DEFAULT_ORDERS: dict[str, str | None] = {
    "split-digits": USUAL_PAIRS,
    "split-mnist": USUAL_PAIRS,
    "split-fashion-mnist": USUAL_PAIRS,
    "split-notmnist": "A/F,B/G,C/H,D/I,E/J",
    PERMUTED: None,
}
