"""Builds timm models."""

from pathlib import Path
from typing import Any

from optforge.errors import RecipeError, import_extra, suggest
from optforge.interface import Interface
from optforge.losses.builtin import class_loss
from optforge.models import hub
from optforge.models.bundle import ModelBundle
from optforge.recipe.job import ModelSettings


def build_timm(settings: ModelSettings) -> ModelBundle:
    timm = import_extra("timm", "timm", "model=timm")
    name = hub.location(str(settings.name))
    revision = f"@{settings.revision}" if settings.revision else ""
    if Path(name).is_dir():
        source = f"local-dir:{name}"
    elif "/" in name or revision:
        source = f"hf-hub:{name if '/' in name else f'timm/{name}'}{revision}"
    elif timm.is_model(name):
        source = name
    else:
        raise RecipeError(f"timm has no model '{name}'. {suggest(name, timm.list_models())}")
    classes: dict[str, Any] = {"num_classes": settings.classes} if settings.classes else {}
    with hub.loading(name):
        model = timm.create_model(source, pretrained=settings.pretrained, **classes, **settings.config)
    data = timm.data.resolve_model_data_config(model)
    channels, _, size = data["input_size"]
    names = model.pretrained_cfg.get("label_names") or ()
    interface = Interface(
        "image",
        classes=model.num_classes,
        class_ids={name: n for n, name in enumerate(names)} if len(names) == model.num_classes else {},
        image_size=settings.config.get("img_size", size),
        channels=settings.config.get("in_chans", channels),
        image_mean=tuple(data["mean"]),
        image_std=tuple(data["std"]),
    )
    return ModelBundle(model.train(), interface, class_loss)
