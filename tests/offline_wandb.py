"""Reads back what the real W&B client wrote offline."""

import json
from types import SimpleNamespace


def read_run(folder):
    (file,) = folder.glob("wandb/offline-*/*.wandb") if (folder / "wandb").exists() else folder.rglob("*.wandb")
    records = list(_records(file))
    run = next(record.run for record in records if record.HasField("run"))
    return SimpleNamespace(
        name=run.display_name,
        id=run.run_id,
        group=run.run_group,
        job_type=run.job_type,
        config=_values(run.config.update),
        history=[_values(record.history.item) for record in records if record.HasField("history")],
        summary=_values(item for record in records for item in record.summary.update),
        exit_codes=[record.exit.exit_code for record in records if record.HasField("exit")],
        artifacts={entry.path: entry.local_path for r in records for entry in r.artifact.manifest.contents},
        files=file.parent / "files",
    )


def _records(file):
    from wandb.proto.wandb_internal_pb2 import Record

    content, position, parts = file.read_bytes(), 7, b""
    while position + 7 <= len(content):  # LevelDB's log format, in blocks of 32 KiB
        position += -position % 32768 if -position % 32768 < 7 else 0
        size, kind = int.from_bytes(content[position + 4 : position + 6], "little"), content[position + 6]
        parts, position = parts + content[position + 7 : position + 7 + size], position + 7 + size
        if kind in (1, 4):
            yield Record.FromString(parts)
            parts = b""


def _values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}
