"""One Weights & Biases run. A failure of W&B is reported, and never ends the training.

W&B never waits for a login here. Without an API key, or if the server cannot be reached, the run is logged offline.
"""

import netrc
import os
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

from optforge.errors import first_line
from optforge.recipe.settings import LoggerSettings
from optforge.reporting.secrets import redacted

_LOCAL_MODES = ("offline", "dryrun", "disabled")
# These hold unless the user has set them. W&B's own are 90 seconds to start, and no limit to finish.
_LIMITS_S = {"init_timeout": 30.0, "finish_timeout": 120.0}


def log_row(run: Any, row: Mapping[str, Any]) -> None:
    """Logs a row of figures to a W&B `run`, at the step that the row has under "step"."""
    run.log({name: value for name, value in row.items() if name != "step"}, step=row["step"])


class WandbLogger:
    """A W&B run that starts when this object is made. After any failure of W&B, its methods do nothing.

    Args:
        settings: The job's `logger` group.
        config: The config that W&B shows for the run.
        folder: Where W&B keeps its files.
        name: The run's name, unless `settings` has one.
        group: The name of the sweep that the run is part of.
        job_type: The job's task.
    """

    def __init__(
        self,
        settings: LoggerSettings,
        config: Mapping[str, Any],
        folder: Path,
        name: str | None = None,
        group: str | None = None,
        job_type: str | None = None,
    ) -> None:
        self._run: Any = None
        self._last_step = 0
        if settings.name:
            # The runs of a sweep all have the user's name, and still have to be told apart.
            name = f"{settings.name} {name}" if group else settings.name
        with self._guarded():
            import wandb

            self._wandb = wandb
            # This has what `wandb offline`, `wandb login` and `wandb init` have stored, and the WANDB_ variables.
            stored = wandb.Settings() if settings.mode == "disabled" else wandb.setup().settings
            self._mode = _choose_mode(settings.mode or os.environ.get("WANDB_MODE"), stored)
            project = settings.project
            if project == LoggerSettings.project and stored.project:
                project = stored.project  # It comes before optforge's default.
            limits = {key: limit for key, limit in _LIMITS_S.items() if key not in stored.model_fields_set}
            self._start(
                project=project,
                entity=settings.entity,
                name=redacted(name),
                group=group,
                job_type=job_type,
                tags=redacted(settings.tags) or None,
                config=redacted(dict(config)),
                dir=folder,
                reinit="create_new",  # Otherwise a second run in one process would be the first one again.
                settings=wandb.Settings(
                    silent=True,
                    console="off",
                    x_save_requirements=False,
                    x_disable_meta=redacted(sys.argv) != sys.argv,  # W&B's metadata has the command line in it.
                    finish_timeout_raises=True,
                    **limits,
                ),
            )

    def log(self, row: Mapping[str, Any]) -> None:
        """Logs a row of figures. W&B cannot go back, so the steps that a restart repeats keep their first rows."""
        if self._run is None or row["step"] < self._last_step:
            return
        self._last_step = row["step"]
        with self._guarded():
            log_row(self._run, row)

    def log_pictures(self, pictures: Mapping[str, Path]) -> None:
        """Logs image files, by name, at the current step."""
        if self._run is None:
            return
        with self._guarded():
            self._run.log({name: self._wandb.Image(str(path)) for name, path in pictures.items()}, commit=False)

    def log_table(self, name: str, columns: list[str], rows: list[list[Any]]) -> None:
        """Logs a table at the current step."""
        if self._run is None:
            return
        with self._guarded():
            table = self._wandb.Table(columns=columns, data=rows, allow_mixed_types=True)
            self._run.log({name: table}, commit=False)

    def finish(
        self,
        summary: Mapping[str, Any],
        ok: bool,
        files: Sequence[Path] = (),
        sync: str | None = None,
        quiet: bool = False,
    ) -> None:
        """Ends the run, and prints its address or the command that uploads it.

        Args:
            summary: The run's final figures.
            ok: Whether the job succeeded.
            files: Files to store as the run's artifact.
            sync: What that command should upload, if that is more than this run.
            quiet: Whether to leave that command out, as the jobs of a sweep do.
        """
        run = self._run
        if run is None:
            return
        with self._guarded():
            run.log({}, commit=True)  # A last row that was still open would overwrite the summary.
            run.summary.update(redacted(dict(summary)))
            if files:
                artifact = self._wandb.Artifact(f"results-{run.id}", type="results")
                for file in files:
                    artifact.add_file(str(file), policy="immutable", skip_cache=True)
                run.log_artifact(artifact)

            run_folder = shlex.quote(str(Path(run.dir).parent))
            url = None if self._mode in _LOCAL_MODES else run.url
            try:
                run.finish(exit_code=0 if ok else 1)
            except TimeoutError:
                _warn(f"W&B did not finish uploading. To upload the rest: wandb sync {run_folder}")
            if url:
                print(f"W&B run: {url}", flush=True)
            elif self._mode != "disabled" and not quiet:
                print(f"W&B ran offline. To upload it: wandb sync {sync or run_folder}", flush=True)
        self._run = None

    def _start(self, **arguments: Any) -> None:
        """Calls `wandb.init`, and falls back to an offline run if an online one cannot start."""
        try:
            self._run = self._wandb.init(mode=self._mode, **arguments)
        except (self._wandb.Error, TimeoutError) as error:
            if self._mode in _LOCAL_MODES:
                raise
            _warn(f"W&B could not start online, so this run is logged offline: {first_line(error)}")
            self._mode = "offline"
            self._run = self._wandb.init(mode="offline", **arguments)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """Turns any error of W&B into a warning, and gives up the run."""
        try:
            yield
        except Exception as error:
            _warn(f"W&B failed, and the job goes on without it: {first_line(error)}")
            self._run = None


def _choose_mode(asked: str | None, stored: Any) -> str:
    """Returns the mode that was asked for or stored, but "offline" if that mode needs an API key and there is none."""
    mode = asked or stored.mode
    if mode in _LOCAL_MODES or _has_api_key(stored):
        return mode
    is_users_choice = asked or "mode" in stored.model_fields_set
    if is_users_choice:
        _warn("W&B has no API key, so this run is logged offline. Run `wandb login` to log online.")
    return "offline"


def _has_api_key(stored: Any) -> bool:
    """Returns whether W&B will find a key. Without one it would ask on the terminal, and the job would wait."""
    if stored.api_key or os.environ.get("WANDB_API_KEY") or stored.identity_token_file:
        return True
    try:
        logins = netrc.netrc(Path(os.environ.get("NETRC", "~/.netrc")).expanduser())
        return urlparse(stored.base_url).netloc in logins.hosts
    except (OSError, netrc.NetrcParseError):
        return False


def _warn(message: str) -> None:
    print(redacted(message), file=sys.stderr, flush=True)
