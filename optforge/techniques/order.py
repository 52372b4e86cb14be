"""The order of the techniques, written once for training, inference and estimates.

A later technique's patch lies around an earlier one's. So on one block the compiled code calls the checkpoint, which
calls the block, whose layers cast their inputs and then run a fused or quantized kernel.
"""

from optforge.techniques.attention.kernels import ATTENTION
from optforge.techniques.checkpointing.recompute import CHECKPOINTING
from optforge.techniques.compile.compiler import COMPILE
from optforge.techniques.experts import EXPERTS
from optforge.techniques.fusions.layers.technique import LAYER_FUSIONS
from optforge.techniques.fusions.switches import FUSION
from optforge.techniques.graphs import CUDA_GRAPHS
from optforge.techniques.hub_kernels import HUB_KERNELS
from optforge.techniques.mixers.technique import MIXER_KERNELS
from optforge.techniques.precision.casting import PRECISION
from optforge.techniques.precision.float8 import FLOAT8
from optforge.techniques.quantization.quantized_linear import QUANTIZATION
from optforge.techniques.rotary_scaling import ROTARY_SCALING
from optforge.techniques.splitting import SPLITTING
from optforge.techniques.unpad.unpadding import UNPAD

TECHNIQUES = (
    # This may set a layer's `forward`, so it comes before every patch.
    HUB_KERNELS,
    # This copies the model, which has to be as the user made it.
    UNPAD,
    # These four replace what a layer computes, so they lie inside the casts that PRECISION puts on a layer's inputs.
    QUANTIZATION,
    FLOAT8,
    EXPERTS,
    LAYER_FUSIONS,  # It has to know which layers are quantized or in float8.
    MIXER_KERNELS,
    PRECISION,
    ATTENTION,
    # This copies the model, which must not be checkpointed or compiled yet.
    SPLITTING,
    ROTARY_SCALING,
    FUSION,
    CHECKPOINTING,
    # This lies around the checkpoints, so that the compiler sees the recomputation.
    COMPILE,
    CUDA_GRAPHS,
)
