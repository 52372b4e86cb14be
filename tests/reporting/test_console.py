"""The closing table of a job."""

import pytest

from optforge.reporting.console import Display


@pytest.mark.parametrize(("real_speed", "is_shown"), [(600.0, True), (1000.0, False)])
def test_a_bench_shows_real_tokens_by_batch_size_and_only_where_there_was_padding(capsys, real_speed, is_shown):
    metrics = {
        "tokens_per_s": 1000.0,
        "real_tokens_per_s": real_speed,
        "train_tokens_per_s": {"4": 1000.0},
        "train_real_tokens_per_s": {"4": real_speed},
        "train_mfu": {"4": 0.5},
    }
    Display(every=1).table(metrics)
    speeds = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines() if "tokens/s" in line]
    assert speeds[0] == "training tokens/s, batch 4 1,000"
    assert speeds[1:] == (["training real tokens/s, batch 4 600"] if is_shown else [])
