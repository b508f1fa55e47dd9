"""Tells from a metric's name what the metric is: a training loss, a validation loss, a result.

The agent uses these rules to choose a job's main metric, and the clients to rank a sweep.
"""

import re
from functools import lru_cache

_WORD = re.compile(
    r"(?i:(?:train|validation|valid|val|eval|test|dev)(?=loss|acc))|[A-Z]+(?![a-z])|[A-Z]?[a-z]+"
)


def word_set(words: str) -> frozenset[str]:
    """Return the words of a text that lists them with spaces between."""
    return frozenset(words.split())


TRAINING_WORDS = word_set("train training tr trn")
VALIDATION_WORDS = word_set("val valid validation eval evaluation test testing dev")
_LOSSES = word_set("loss logloss mlogloss nll celoss")
_ERRORS = word_set("cost mse rmse mae entropy crossentropy xent")
_RESULTS = (
    _LOSSES
    | _ERRORS
    | word_set(
        "acc accuracy ppl perplexity reward rew auc bleu wer cer iou miou dice psnr ssim fid"
    )
    | word_set("precision recall score bpc bpb")
)
_OTHER_RESULTS = re.compile(
    r"(?i)(?:^|[_/.\-])(?:f1|r2|top-?[15]|m?ap(?:50|75)?|prec@\d)(?:$|[_/\-])"
)
_SETTING_WORDS = word_set(
    "weight weights scale scaler scaling coef coeff coefficient factor alpha beta gamma lambda type"
    " thresh threshold interval freq every num fn window smoothing ratio patience steps mixed"
)
SUMMARY_WORDS = word_set("best min max lowest highest prev previous")
_AVERAGES = word_set("avg average mean running total reduced batch step epoch current final lm")


@lru_cache(maxsize=4096)
def is_result(name: str) -> bool:
    """Return whether a name is that of a loss, an accuracy or another usual result."""
    words = words_in(name)
    is_known = words & _RESULTS or _OTHER_RESULTS.search(name)
    return bool(is_known) and not words & _SETTING_WORDS


def is_loss(name: str) -> bool:
    """Return whether a name is that of a current loss, in training or in validation."""
    words = words_in(name)
    return bool(words & _LOSSES) and not words & (_SETTING_WORDS | SUMMARY_WORDS)


def is_validation_loss(name: str) -> bool:
    """Return whether a name is that of a current loss on data that the job does not train on."""
    words = words_in(name)
    return "loss" in name.lower() and bool(words & VALIDATION_WORDS) and not words & SUMMARY_WORDS


@lru_cache(maxsize=4096)
def training_loss_rank(name: str) -> int | None:
    """Rank a name as the training loss, with 0 the surest. Return None for any other name."""
    words = words_in(name)
    if words & (VALIDATION_WORDS | _SETTING_WORDS | SUMMARY_WORDS):
        return None
    if words & _LOSSES:
        return 1 if words - _LOSSES - TRAINING_WORDS - _AVERAGES else 0
    is_error = words - TRAINING_WORDS - _AVERAGES <= _ERRORS or words >= {"cross", "entropy"}
    return 2 if is_error and words & _ERRORS and words - TRAINING_WORDS != {"entropy"} else None


@lru_cache(maxsize=4096)
def words_in(name: str) -> frozenset[str]:
    """Split a name such as `val/meanLoss` into its words, in lower case."""
    return frozenset(word.lower() for word in _WORD.findall(name))
