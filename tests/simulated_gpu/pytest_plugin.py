"""Decides where each test runs: on the CPU, on a real GPU, or on which of the simulated ones.

A process has one simulated GPU for good, so each needs a pytest run of its own: `pytest --simulated-gpu=t4`.
"""

from pathlib import Path

import pytest

from tests.simulated_gpu import GPUS, CannotSimulateError, install

DEFAULT_GPU = "h100"
_MARKERS = [
    f"gpus(*names): the simulated GPUs on which a cuda test runs; without it, only {DEFAULT_GPU}",
    "real_gpu(why): a cuda test that the simulated GPU cannot judge",
    "simulated_only: a cuda test that needs the simulated GPU, as it does to read the log",
]


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("simulated GPU")
    group.addoption("--simulated-gpu", choices=list(GPUS), help="run only the cuda tests, on this simulated GPU")
    group.addoption(
        "--cuda-lists",
        type=Path,
        metavar="FOLDER",
        help="for scripts/test: a run without --simulated-gpu leaves the cuda tests out and lists their files here, "
        "by GPU, and a run with it collects only the files on its list",
    )


def pytest_configure(config: pytest.Config) -> None:
    for marker in _MARKERS:
        config.addinivalue_line("markers", marker)
    gpu = config.getoption("simulated_gpu")
    only_starts_workers = config.getoption("numprocesses", None) and not hasattr(config, "workerinput")
    if gpu and not only_starts_workers:
        try:
            install(gpu)
        except CannotSimulateError as error:
            raise pytest.UsageError(str(error)) from None


def pytest_report_header(config: pytest.Config) -> str | None:
    gpu = config.getoption("simulated_gpu")
    return f"simulated GPU: {GPUS[gpu].device_name}" if gpu else None


def pytest_ignore_collect(collection_path: Path, config: pytest.Config) -> bool | None:
    """Importing every test file takes longer than the few tests of most GPUs do."""
    gpu = config.getoption("simulated_gpu")
    folder = config.getoption("cuda_lists")
    if gpu and folder and collection_path.is_file():
        is_listed = str(collection_path) in (folder / gpu).read_text().splitlines()
        return None if is_listed else True
    return None


@pytest.hookimpl(trylast=True)  # after -k and -m have made their choice
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    for item in items:
        _check_markers(item)
    cuda_items = [item for item in items if item.get_closest_marker("cuda")]
    gpu = config.getoption("simulated_gpu")
    folder = config.getoption("cuda_lists")
    if gpu:
        _keep_only([item for item in cuda_items if gpu in _gpus_of(item)], items, config)
        for item in items:
            if marker := item.get_closest_marker("real_gpu"):
                item.add_marker(pytest.mark.skip(reason=f"needs a real GPU: {marker.args[0]}"))
    elif folder:
        _write_lists(cuda_items, folder)
        _keep_only([item for item in items if not item.get_closest_marker("cuda")], items, config)
    else:
        _skip_what_this_machine_cannot_run(cuda_items)


def _check_markers(item: pytest.Item) -> None:
    """A slip in a marker would keep a test from ever running."""
    for name in ("gpus", "real_gpu", "simulated_only"):
        if item.get_closest_marker(name) and not item.get_closest_marker("cuda"):
            raise pytest.UsageError(f"{item.nodeid} is marked `{name}`, so it has to be marked `cuda` too.")
    gpus = _gpus_of(item)
    if not gpus or not set(gpus) <= set(GPUS):
        raise pytest.UsageError(f"{item.nodeid} is marked gpus{gpus}. Choose from {', '.join(GPUS)}.")
    marker = item.get_closest_marker("real_gpu")
    if marker and not marker.args:
        raise pytest.UsageError(f'{item.nodeid} has to say why it needs a real GPU: real_gpu("why").')


def _gpus_of(item: pytest.Item) -> tuple[str, ...]:
    marker = item.get_closest_marker("gpus")
    return marker.args if marker else (DEFAULT_GPU,)


def _keep_only(kept: list[pytest.Item], items: list[pytest.Item], config: pytest.Config) -> None:
    kept_set = set(kept)
    config.hook.pytest_deselected(items=[item for item in items if item not in kept_set])
    items[:] = kept


def _write_lists(cuda_items: list[pytest.Item], folder: Path) -> None:
    """Every worker of xdist writes the same lists."""
    for gpu in GPUS:
        files = sorted({str(item.path) for item in cuda_items if gpu in _gpus_of(item)})
        if files:
            (folder / gpu).write_text("\n".join(files))


def _skip_what_this_machine_cannot_run(cuda_items: list[pytest.Item]) -> None:
    import torch

    for item in cuda_items:
        option = f"--simulated-gpu={_gpus_of(item)[0]}"
        if item.get_closest_marker("simulated_only"):
            item.add_marker(pytest.mark.skip(reason=f"needs {option}"))
        elif not torch.cuda.is_available():
            marker = item.get_closest_marker("real_gpu")
            reason = f"needs a real GPU: {marker.args[0]}" if marker else f"needs a CUDA GPU, or {option}"
            item.add_marker(pytest.mark.skip(reason=reason))
