"""fusion.gated_mlp for experts: their `activation(gate) * up` runs as kernels/gated.py.

The experts get a row for each expert that a token chose, so this saves several times what it does in a dense MLP. A
parity check on random numbers shows which activation they have. gpt-oss clamps its features, and keeps its own code.
"""

from typing import Any

from torch import Tensor, nn

from optforge.kernels import private
from optforge.kernels.gated import ACTIVATIONS, gated_activation, plain_gated_activation
from optforge.techniques.experts.stacks import activate
from optforge.techniques.fusions.layers import replaceable
from optforge.techniques.patches import Patches
from optforge.tracing.parity import agrees_elementwise, outcome_of, random_values

_FUSED_ACTIVATION = "fused_activation"  # This attribute of the experts holds a key of ACTIVATIONS.


def fuse_activation(experts: nn.Module, patches: Patches) -> bool:
    """Gives grouped experts the kernel, if it computes what their own code does. Returns whether it does."""
    with private.outside_the_step():
        projected = random_values(2, 256)
        projected[1] *= 1000  # The second row is so large that a clamp would show.
        own = outcome_of(activate, private.copy_with(experts, _unhooked_children(experts)), projected.clone())
        matches = [name for name in ACTIVATIONS if agrees_elementwise(own, plain_gated_activation([projected], name))]
    if not matches:
        return False
    vars(experts)[_FUSED_ACTIVATION] = matches[0]
    patches.callback(vars(experts).pop, _FUSED_ACTIVATION, None)
    return True


def hidden_features(experts: nn.Module, projected: Tensor) -> Tensor:
    """Returns the hidden features. The backward pass may overwrite `projected`, so nothing else may keep it."""
    name = vars(experts).get(_FUSED_ACTIVATION)
    if name is None or not replaceable.takes_kernels(projected):
        return activate(experts, projected)
    if any(private.has_hooks(child) for child in experts.children()):  # The activation then has to be called.
        return activate(experts, projected)
    return gated_activation([projected], name, may_overwrite=True)


def _unhooked_children(experts: nn.Module) -> dict[str, Any]:
    return {name: private.copy_with(child, {}) for name, child in experts.named_children()}
