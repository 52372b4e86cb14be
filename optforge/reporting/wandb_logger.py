"""One W&B run. A failure of W&B is reported and never ends the training."""

import functools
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
from optforge.recipe.job import LoggerSettings
from optforge.reporting.secrets import redacted

_LOCAL_MODES = ("offline", "dryrun", "disabled")
_LIMITS_S = {"init_timeout": 30.0, "finish_timeout": 120.0}  # unless the user has set them; W&B's are 90 and none


def log_row(run: Any, row: Mapping[str, Any]) -> None:
    run.log({name: value for name, value in row.items() if name != "step"}, step=row["step"])


class WandbLogger:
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
        if settings.name:  # the runs of a group still have to be told apart
            name = f"{settings.name} {name}" if group else settings.name
        with self._guarded():
            import wandb

            self._wandb = wandb
            # What `wandb offline`, `wandb login` and `wandb init` have stored, and the WANDB_ variables.
            stored = wandb.setup().settings if settings.mode != "disabled" else wandb.Settings()
            self._mode = _mode(settings.mode or os.environ.get("WANDB_MODE"), stored)
            limits = {key: limit for key, limit in _LIMITS_S.items() if key not in stored.model_fields_set}
            start = functools.partial(
                wandb.init,
                project=settings.project
                if settings.project != LoggerSettings.project
                else stored.project or settings.project,
                entity=settings.entity,
                name=redacted(name),
                group=group,
                job_type=job_type,
                tags=redacted(settings.tags) or None,
                config=redacted(dict(config)),
                dir=folder,
                reinit="create_new",
                settings=wandb.Settings(
                    silent=True,
                    console="off",
                    x_save_requirements=False,
                    x_disable_meta=redacted(sys.argv) != sys.argv,  # its metadata has the command line in it
                    finish_timeout_raises=True,
                    **limits,
                ),
            )
            try:
                self._run = start(mode=self._mode)
            except (wandb.Error, TimeoutError) as error:
                if self._mode in _LOCAL_MODES:
                    raise
                _tell(f"W&B could not start online, so this run is logged offline: {first_line(error)}")
                self._mode = "offline"
                self._run = start(mode="offline")

    def log(self, row: Mapping[str, Any]) -> None:
        """W&B takes no step twice, so those that a restart repeats keep their first row."""
        if self._run is not None and row["step"] >= self._last_step:
            self._last_step = row["step"]
            with self._guarded():
                log_row(self._run, row)

    def log_pictures(self, pictures: Mapping[str, Path]) -> None:
        if self._run is not None:
            with self._guarded():
                self._run.log({name: self._wandb.Image(str(path)) for name, path in pictures.items()}, commit=False)

    def log_comparison(self, columns: list[str], rows: list[list[Any]], pictures: Mapping[str, Path]) -> None:
        self.log_table("comparison", columns, rows)
        self.log_pictures(pictures)

    def log_table(self, name: str, columns: list[str], rows: list[list[Any]]) -> None:
        if self._run is not None:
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
        """`files` become the run's artifact. `sync` is what to upload, if that is more than this run."""
        if (run := self._run) is None:
            return
        with self._guarded():
            run.log({}, commit=True)  # or the last row would overwrite the summary
            run.summary.update(redacted(dict(summary)))
            if files:
                artifact = self._wandb.Artifact(f"results-{run.id}", type="results")
                for file in files:
                    artifact.add_file(str(file), policy="immutable", skip_cache=True)
                run.log_artifact(artifact)
            folder, url = Path(run.dir).parent, None if self._mode in _LOCAL_MODES else run.url
            try:
                run.finish(exit_code=0 if ok else 1)
            except TimeoutError:
                _tell(f"W&B did not finish uploading. To upload the rest: wandb sync {shlex.quote(str(folder))}")
            if url:
                print(f"W&B run: {url}", flush=True)
            elif self._mode != "disabled" and not quiet:
                print(f"W&B ran offline. To upload it: wandb sync {sync or shlex.quote(str(folder))}", flush=True)
        self._run = None

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            _tell(f"W&B failed, and the job goes on without it: {first_line(error)}")
            self._run = None


def _mode(asked: str | None, stored: Any) -> str:
    mode = asked or stored.mode
    if mode in _LOCAL_MODES or _has_api_key(stored):
        return mode
    if asked or "mode" in stored.model_fields_set:
        _tell("W&B has no API key, so this run is logged offline. Run `wandb login` to log online.")
    return "offline"


def _has_api_key(stored: Any) -> bool:
    """Without one, W&B would ask for it on the terminal."""
    if stored.api_key or os.environ.get("WANDB_API_KEY") or stored.identity_token_file:
        return True
    try:
        logins = netrc.netrc(Path(os.environ.get("NETRC", "~/.netrc")).expanduser())
        return urlparse(stored.base_url).netloc in logins.hosts
    except (OSError, netrc.NetrcParseError):
        return False


def _tell(message: str) -> None:
    print(redacted(message), file=sys.stderr, flush=True)
