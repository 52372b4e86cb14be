"""What the data holds, in words."""

from optforge.data.samples import Samples


def short_form(train: Samples | None, validation: Samples | None) -> list[str]:
    parts = (("training", train), ("validation", validation))
    return ["Data: " + ", ".join(f"{len(samples):,} {name} samples" for name, samples in parts if samples)]
