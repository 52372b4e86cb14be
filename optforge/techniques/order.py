"""The order of the techniques, written once for training, inference and estimates."""

from optforge.techniques.attention.kernels import ATTENTION
from optforge.techniques.checkpointing.recompute import CHECKPOINTING
from optforge.techniques.compile.compiler import COMPILE
from optforge.techniques.experts import EXPERTS
from optforge.techniques.fusions.layers.technique import LAYER_FUSIONS
from optforge.techniques.fusions.switches import FUSION
from optforge.techniques.graphs import CUDA_GRAPHS
from optforge.techniques.hub_kernels import HUB_KERNELS
from optforge.techniques.precision.casting import PRECISION
from optforge.techniques.precision.float8 import FLOAT8
from optforge.techniques.quantization.quantized_linear import QUANTIZATION
from optforge.techniques.rotary_scaling import ROTARY_SCALING
from optforge.techniques.splitting import SPLITTING
from optforge.techniques.unpad.unpadding import UNPAD

TECHNIQUES = (
    HUB_KERNELS,  # may set a layer's `forward`, so it comes before every patch
    UNPAD,  # copies the model as the user made it
    QUANTIZATION,  # inside the casts of a layer's inputs
    FLOAT8,  # likewise
    EXPERTS,  # likewise
    LAYER_FUSIONS,  # likewise, and once it is known which layers are quantized or in float8
    PRECISION,
    ATTENTION,
    SPLITTING,  # copies the model while it still runs its own code
    ROTARY_SCALING,
    FUSION,
    CHECKPOINTING,
    COMPILE,  # around the checkpoints, so that it sees the recomputation
    CUDA_GRAPHS,
)
