"""scripts/gpu_bundle: collects what scripts/gpu_check needs on a GPU machine that has no network.

That machine is taken to have torch and transformers. The bundle has wheels of everything else, in the versions that are
installed here, and text to train on. It stays under 50 MiB, and is unpacked there without pip.
"""

import argparse
import gzip
import hashlib
import io
import json
import os
import platform
import shutil
import stat
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).parents[2]
DEFAULT_FOLDER = ROOT / "dist/gpu-bundle"
_WIKITEXT = ROOT.parent / "shared/data/wikitext2"
_MOST_BYTES = 50 * 2**20
_FOR_THE_CHECK = ("pytest", "pytest-xdist")
# The GPU machine has torch, transformers and what those install.
_ALREADY_THERE = {
    *("torch", "triton", "filelock", "jinja2", "setuptools"),
    *("transformers", "huggingface-hub", "tokenizers", "safetensors"),
    *("numpy", "pyyaml", "tqdm", "packaging", "rich", "pygments", "certifi", "idna"),
}
_SMALLER_AS_PYTHON = {"fonttools", "torchao"}


def needed(requirements: Iterable[str], python: str) -> dict[str, metadata.Distribution]:
    """Returns the installed packages that `requirements` need, directly or not, and the GPU machine lacks."""
    from packaging.requirements import Requirement
    from packaging.utils import canonicalize_name

    there = {"python_version": python, "python_full_version": f"{python}.0", "sys_platform": "linux", "extra": ""}
    found = {}
    pending = list(requirements)
    while pending:
        requirement = Requirement(pending.pop())
        name = canonicalize_name(requirement.name)
        applies = not requirement.marker or requirement.marker.evaluate(there)
        if applies and name not in found and name not in _ALREADY_THERE:
            found[name] = metadata.distribution(name)
            pending += found[name].requires or []
    return found


def _fetch_wheels(folder: Path, python: str, machine: str) -> None:
    own = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    download = ("download", "--only-binary=:all:", f"--python-version={python}", f"--dest={folder}")
    platforms = [f"--platform=manylinux{glibc}_{machine}" for glibc in (2014, *(f"_2_{n}" for n in range(17, 29)))]
    commands: dict[tuple[str, ...], list[str]] = {}
    for name, package in needed([*own, *_FOR_THE_CHECK], python).items():
        if name in _SMALLER_AS_PYTHON:
            command = (*download, "--platform=any")
        elif "-none-any" in (package.read_text("WHEEL") or ""):
            command = ("wheel", f"--wheel-dir={folder}")  # DeepSpeed is published as source only.
        else:
            command = (*download, *platforms)
        commands.setdefault(command, []).append(f"{name}=={package.version}")
    for command, pins in commands.items():
        done = subprocess.run(
            [sys.executable, "-m", "pip", *command, "--no-deps", *pins], capture_output=True, text=True
        )
        if done.returncode:
            raise SystemExit(f"pip could not get the wheels for Python {python} on {machine}:\n{done.stderr[-1000:]}")


def _compress_harder(wheel: Path) -> None:
    """Compresses a wheel again with LZMA, which saves a quarter and which pip reads too."""
    with zipfile.ZipFile(io.BytesIO(wheel.read_bytes())) as source, zipfile.ZipFile(wheel, "w") as target:
        for member in source.infolist():
            target.writestr(member, source.read(member), zipfile.ZIP_LZMA)


def make(folder: Path, python: str, machine: str, texts: dict[str, Path]) -> int:
    """Makes a bundle in `folder`, and returns its size. An earlier bundle stays until the new one is complete."""
    if folder.exists() and not (folder / "bundle.json").exists() and (folder.is_file() or any(folder.iterdir())):
        raise SystemExit(f"{folder} holds something other than a bundle. Choose another --out.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as temporary:
        draft = Path(temporary, "bundle")
        draft.mkdir()
        for name, file in texts.items():
            (draft / f"{name}.txt.gz").write_bytes(gzip.compress(file.read_bytes(), mtime=0))
        _fetch_wheels(draft, python, machine)
        for wheel in sorted(draft.glob("*.whl"), key=os.path.getsize)[-6:]:
            _compress_harder(wheel)
        files = {file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in sorted(draft.iterdir())}
        (draft / "bundle.json").write_text(json.dumps({"python": python, "machine": machine, "files": files}, indent=1))
        size = sum(file.stat().st_size for file in draft.iterdir())
        if size >= _MOST_BYTES:
            largest = max(draft.iterdir(), key=os.path.getsize).name
            raise SystemExit(f"The bundle would have {size / 2**20:.1f} MiB, and the limit is 50. Largest: {largest}")
        shutil.rmtree(folder, ignore_errors=True)
        draft.rename(folder)
    return size


def unpacked(folder: Path) -> Path:
    """Unpacks a bundle into the cache, once, and returns the folder with its packages and texts.

    This needs no pip, and leaves the machine's own packages as they are.
    """
    if not (folder / "bundle.json").is_file():
        raise SystemExit(f"There is no bundle in {folder}. Make one with scripts/gpu_bundle.")
    manifest = (folder / "bundle.json").read_bytes()
    made = json.loads(manifest)
    python = "{}.{}".format(*sys.version_info)
    machine = platform.machine()
    if (made["python"], made["machine"]) != (python, machine):
        raise SystemExit(
            f"The bundle in {folder} is for Python {made['python']} on {made['machine']}. For this one, make it with "
            f"scripts/gpu_bundle --python {python} --machine {machine}"
        )
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "optforge")
    cache = Path(os.environ.get("OPTFORGE_CACHE") or cache).absolute()
    site = cache / f"gpu-{hashlib.sha256(manifest).hexdigest()[:16]}"
    if site.exists():
        return site
    site.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=site.parent) as temporary:
        draft = Path(temporary, "site")
        draft.mkdir()
        for name, digest in made["files"].items():
            if not (folder / name).is_file() or hashlib.sha256((folder / name).read_bytes()).hexdigest() != digest:
                raise SystemExit(f"{folder / name} is missing or damaged. Copy the bundle again.")
            _unpack(folder / name, draft)
        draft.rename(site)
    return site


def _unpack(file: Path, site: Path) -> None:
    if file.suffix == ".gz":
        (site / file.stem).write_bytes(gzip.decompress(file.read_bytes()))
        return
    with zipfile.ZipFile(file) as wheel:
        for member in wheel.infolist():
            path = wheel.extract(member, site)
            mode = member.external_attr >> 16
            if mode & stat.S_IXUSR:  # W&B's service is a program, and has to stay executable.
                os.chmod(path, 0o755)


def main() -> None:
    parser = argparse.ArgumentParser("gpu_bundle", description=__doc__)
    parser.add_argument("--out", type=Path, default=DEFAULT_FOLDER, help="dist/gpu-bundle by default")
    parser.add_argument("--python", default="3.12", help="the GPU machine's version (default: %(default)s)")
    parser.add_argument("--machine", default="x86_64", help="its processor (default: %(default)s)")
    parser.add_argument("--text", type=Path, help="to train on; by default WikiText-2 from ../shared/data, if there")
    options = parser.parse_args()
    texts = {"train": _WIKITEXT / "valid.txt", "validation": _WIKITEXT / "test.txt"} if _WIKITEXT.exists() else {}
    if options.text:
        if not options.text.is_file():
            parser.error(f"--text {options.text} is not a file")
        texts = {"train": options.text}
    if not texts:
        print("With no --text, the check will train on optforge's built-in text.")
    size = make(options.out.absolute(), options.python, options.machine, texts)
    where = "" if options.out == DEFAULT_FOLDER else f" --bundle {options.out}"
    print(f"{options.out}: {size / 2**20:.1f} MiB. Copy it with the checkout, and run there: scripts/gpu_check{where}")


if __name__ == "__main__":
    main()
