"""One W&B run. A failure of W&B is reported and never ends the training."""

import netrc
import os
import shlex
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

from optforge.errors import first_line
from optforge.recipe.job import LoggerSettings


def log_row(run: Any, row: Mapping[str, Any]) -> None:
    run.log({name: value for name, value in row.items() if name != "step"}, step=row["step"])


class WandbLogger:
    def __init__(
        self, settings: LoggerSettings, config: Mapping[str, Any], folder: Path, name: str | None = None
    ) -> None:
        self._run: Any = None
        self._mode = settings.mode or os.environ.get("WANDB_MODE") or ("online" if _has_api_key() else "offline")
        if self._mode == "online" and not _has_api_key():
            _tell("W&B has no API key, so this run is logged offline. Run `wandb login` to log online.")
            self._mode = "offline"
        with self._guarded():
            import wandb

            self._run = wandb.init(
                project=settings.project,
                entity=settings.entity,
                name=settings.name or name,
                tags=list(settings.tags),
                config=dict(config),
                dir=folder,
                mode=self._mode,
                reinit="create_new",
                settings=wandb.Settings(silent=True, console="off"),
            )

    def log(self, row: Mapping[str, Any]) -> None:
        if self._run is not None:
            with self._guarded():
                log_row(self._run, row)

    def finish(self, summary: Mapping[str, Any], ok: bool) -> None:
        if (run := self._run) is None:
            return
        with self._guarded():
            run.log({}, commit=True)  # or the last row would overwrite the summary
            run.summary.update(dict(summary))
            folder, url = Path(run.dir).parent, run.url if self._mode == "online" else None
            run.finish(exit_code=0 if ok else 1)
            if url:
                print(f"W&B run: {url}", flush=True)
            elif self._mode != "disabled":
                print(f"W&B ran offline. To upload it: wandb sync {shlex.quote(str(folder))}", flush=True)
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
    print(message, file=sys.stderr, flush=True)
