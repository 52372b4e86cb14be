"""Builds image classifiers from timm (`model=timm`)."""

from pathlib import Path
from types import ModuleType

from optforge.errors import RecipeError, import_extra, suggest
from optforge.interface import Interface
from optforge.losses.builtin import class_loss
from optforge.models import hub
from optforge.models.bundle import ModelBundle
from optforge.recipe.settings import ModelSettings


def build_timm(settings: ModelSettings) -> ModelBundle:
    """Builds the model that `settings.name` names. `settings.config` holds further arguments of `create_model`."""
    timm = import_extra("timm", "timm", "model=timm")
    name = hub.location(str(settings.name))
    timm_name = _name_for_timm(timm, name, settings.revision)
    head = {"num_classes": settings.classes} if settings.classes else {}
    with hub.loading(name):
        model = timm.create_model(timm_name, pretrained=settings.pretrained, **head, **settings.config)

    preprocessing = timm.data.resolve_model_data_config(model)
    channels, _, image_size = preprocessing["input_size"]
    label_names = model.pretrained_cfg.get("label_names") or ()
    if len(label_names) != model.num_classes:
        label_names = ()  # They are those of the published head, and this model has a new one.
    interface = Interface(
        "image",
        classes=model.num_classes,
        class_ids={label: number for number, label in enumerate(label_names)},
        image_size=settings.config.get("img_size", image_size),
        channels=settings.config.get("in_chans", channels),
        image_mean=tuple(preprocessing["mean"]),
        image_std=tuple(preprocessing["std"]),
    )
    return ModelBundle(model.train(), interface, class_loss)


def _name_for_timm(timm: ModuleType, name: str, revision: str | None) -> str:
    """Returns a folder, a hub id or the name of an architecture in the form that `timm.create_model` takes."""
    if Path(name).is_dir():
        return f"local-dir:{name}"
    if "/" in name or revision:
        hub_id = name if "/" in name else f"timm/{name}"
        return f"hf-hub:{hub_id}@{revision}" if revision else f"hf-hub:{hub_id}"
    if not timm.is_model(name):
        raise RecipeError(f"timm has no model '{name}'. {suggest(name, timm.list_models())}")
    return name
