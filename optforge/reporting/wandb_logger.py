"""One W&B run. A failure of W&B is reported and never ends the training."""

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
        self._mode = settings.mode or os.environ.get("WANDB_MODE") or ("online" if _has_api_key() else "offline")
        if self._mode == "online" and not _has_api_key():
            _tell("W&B has no API key, so this run is logged offline. Run `wandb login` to log online.")
            self._mode = "offline"
        if settings.name:  # the runs of a group still have to be told apart
            name = f"{settings.name} {name}" if group else settings.name
        with self._guarded():
            import wandb

            self._wandb = wandb
            self._run = wandb.init(
                project=settings.project,
                entity=settings.entity,
                name=redacted(name),
                group=group,
                job_type=job_type,
                tags=redacted(settings.tags),
                config=redacted(dict(config)),
                dir=folder,
                mode=self._mode,
                reinit="create_new",
                # Its metadata has the command line in it.
                settings=wandb.Settings(
                    silent=True, console="off", x_save_requirements=False, x_disable_meta=redacted(sys.argv) != sys.argv
                ),
            )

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
            folder, url = Path(run.dir).parent, run.url if self._mode == "online" else None
            run.finish(exit_code=0 if ok else 1)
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


def _has_api_key() -> bool:
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    host = urlparse(os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")).netloc
    try:
        return host in netrc.netrc(os.environ.get("NETRC")).hosts
    except (OSError, netrc.NetrcParseError):
        return False


def _tell(message: str) -> None:
    print(redacted(message), file=sys.stderr, flush=True)
