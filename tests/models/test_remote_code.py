"""A model's own Python files run only if the command says so."""

import json
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers

from optforge.errors import RecipeError
from optforge.jobs import stored_settings
from optforge.models.build import build_source
from optforge.recipe.settings import ModelSettings
from tests.helpers import good_job, job
from tests.tiny_pretrained import edit_json, fine_tune, publish, sums

OVERRIDE = "model.trust_remote_code=true"
OWN_CODE = """
from pathlib import Path

from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

Path({mark!r}).touch()


class OwnConfig(LlamaConfig):
    model_type = "own"


class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig


class OwnTokenizer(PreTrainedTokenizerFast):
    pass
"""


@pytest.fixture
def base(tmp_path, monkeypatch):
    """A model of a type that transformers does not know. Its code leaves the file `ran` beside it."""
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    folder = publish(tmp_path / tmp_path.name)
    (folder / "own.py").write_text(OWN_CODE.format(mark=str(tmp_path / "ran")))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    edit_json(folder / "config.json", model_type="own", architectures=["OwnForCausalLM"], auto_map=classes)
    tokenizer = {"AutoTokenizer": [None, "own.OwnTokenizer"]}
    edit_json(folder / "tokenizer_config.json", tokenizer_class="OwnTokenizer", auto_map=tokenizer)
    return folder


def check_is_refused(results):
    assert results["status"] == "refused"
    assert OVERRIDE in results["reason"]
    assert len(results["reason"].splitlines()) == 1


def test_a_model_with_its_own_code_trains_and_exports_only_when_trusted(tmp_path, base):
    arguments = *fine_tune(base, sums(tmp_path / "sums.jsonl", 12)), "model.lora=2", "quantization=nf4", "steps=1"
    check_is_refused(job(tmp_path / "untrusted", *arguments))
    assert not (tmp_path / "ran").exists()

    # Whoever writes a checkpoint can put any setting into it.
    with mock.patch.dict(stored_settings._UNSTORED_KEYS, model=("weights", "meta")):
        saved = Path(good_job(tmp_path / "trusted", *arguments, OVERRIDE)["checkpoints"]["last"])
    assert (tmp_path / "ran").exists()
    assert json.loads((saved / "checkpoint.json").read_text())["notes"]["config"]["model"]["trust_remote_code"]

    check_is_refused(job(tmp_path / "resumed", f"resume={saved}", "steps=2"))
    export = "task=export", f"model.weights={saved}", "export.merge=true"
    check_is_refused(job(tmp_path / "not_exported", *export))

    good_job(tmp_path / "resumed_with_trust", f"resume={saved}", "steps=2", OVERRIDE)
    folder = good_job(tmp_path / "exported", *export, OVERRIDE)["export"]["pretrained"]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    assert type(model).__name__ == "OwnForCausalLM"
    assert model(torch.tensor([[1, 2]])).logits.isfinite().all()


def test_a_known_type_runs_the_code_of_transformers_unless_it_is_trusted(tmp_path, base):
    edit_json(base / "config.json", model_type="llama", architectures=["LlamaForCausalLM"])
    assert type(build_source(ModelSettings("hf", str(base))).model) is transformers.LlamaForCausalLM
    edit_json(base / "config.json", architectures=["OwnChatModel"])
    with pytest.raises(RecipeError, match=OVERRIDE):
        build_source(ModelSettings("hf", str(base)))
    assert not (tmp_path / "ran").exists()
    trusted = build_source(ModelSettings("hf", str(base), trust_remote_code=True))
    assert type(trusted.model).__name__ == "OwnForCausalLM"


def test_a_meta_model_runs_the_code_of_its_own_revision(base):
    factory = transformers.models.auto.auto_factory
    with mock.patch.object(
        factory, "get_class_from_dynamic_module", wraps=factory.get_class_from_dynamic_module
    ) as get:
        build_source(ModelSettings("hf", str(base), trust_remote_code=True, meta=True, revision="v1"))
    assert get.call_args.kwargs["code_revision"] == "v1"
