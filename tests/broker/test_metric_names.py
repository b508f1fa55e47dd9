"""Which of a job's metrics ranks a sweep by default."""

from types import SimpleNamespace

import pytest

from gpudeck.leaderboard import Leaderboard


def ranked_by(name):
    job = SimpleNamespace(sweep_values={}, metrics={"loss": 0.9, name: 0.4}, main_metric="loss")
    return Leaderboard([job]).default_column.name


@pytest.mark.parametrize(
    "name", ["val_loss", "Validation_loss", "Loss/val", "avg_val_loss", "eval/loss", "evalloss"]
)
def test_a_validation_loss_ranks_a_sweep(name):
    assert ranked_by(name) == name


@pytest.mark.parametrize("name", ["value_loss", "deviation_loss", "best_val_loss", "val_acc"])
def test_other_metrics_leave_that_to_the_training_loss(name):
    assert ranked_by(name) == "loss"
