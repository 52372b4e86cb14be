"""A job ends its loader's workers itself. The garbage collector would close their pipes twice."""

import gc
import multiprocessing

import pytest

from optforge.jobs import step_timer
from tests.helpers import SMALL, good_job


@pytest.mark.parametrize("validation", ["eval_batches=0", "eval_batches=2"])
def test_the_workers_stay_until_they_are_timed_and_none_outlives_the_job(tmp_path, monkeypatch, validation):
    before = set(multiprocessing.active_children())
    timed = []

    def count_workers():
        timed.append(len(set(multiprocessing.active_children()) - before))
        return 0.0

    monkeypatch.setattr(step_timer, "_cpu_s_of_workers", count_workers)
    gc.disable()
    try:
        good_job(tmp_path, *SMALL, "steps=2", "data.workers=2", "save.final=false", validation)
        left = set(multiprocessing.active_children()) - before
    finally:
        gc.enable()
    assert timed[-1] == 2 and not left
