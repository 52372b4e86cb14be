"""Writes the folders beside this file: one tiny Llama, as bitsandbytes and compressed-tensors quantize it.

Each folder also has `expected.pt`, with the values that the library itself decodes. optforge needs neither library, so
the tests read these files. They were made with bitsandbytes 0.51 and compressed-tensors 0.21, by

    python -m tests.quantized_files.make
"""

import tempfile
from pathlib import Path

import torch
import transformers

FOLDER = Path(__file__).parent
BITSANDBYTES = {
    "nf4_double": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "fp4_in_floats": {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4", "bnb_4bit_quant_storage": "bfloat16"},
    "int8": {"load_in_8bit": True},
}
COMPRESSED_TENSORS = {
    "fp8_tensor": {"strategy": "tensor"},
    "fp8_channel": {"strategy": "channel"},
    "fp8_block": {"strategy": "block", "block_structure": [16, 16]},
}
FORMATS = (*BITSANDBYTES, *COMPRESSED_TENSORS)


def llama(inner):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": inner, "num_hidden_layers": 1, "num_attention_heads": 2}
    tokens = {"vocab_size": 256, "bos_token_id": None, "eos_token_id": 126, "tie_word_embeddings": True}
    config = transformers.LlamaConfig(**sizes, **tokens, initializer_range=0.1)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def with_bitsandbytes(folder, settings):
    from bitsandbytes import functional

    with tempfile.TemporaryDirectory() as plain:
        # Double quantization gives 256 scales one scale of their own, so it needs a weight with more.
        llama(inner=523 if settings.get("bnb_4bit_use_double_quant") else 40).save_pretrained(plain)
        quantization = transformers.BitsAndBytesConfig(**settings)
        model = transformers.AutoModelForCausalLM.from_pretrained(plain, quantization_config=quantization)
    model.save_pretrained(folder)
    expected = {}
    for name, weight in model.named_parameters():
        if getattr(weight, "quant_state", None) is not None:
            expected[name] = functional.dequantize_4bit(weight.data, weight.quant_state)
        elif weight.dtype == torch.int8:
            expected[name] = functional.int8_vectorwise_dequant(weight.data, weight.SCB).bfloat16()
    return expected


def with_compressed_tensors(folder, scheme):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    fp8 = {"type": "float", "num_bits": 8}
    group = {"targets": ["Linear"], "weights": fp8 | scheme, "input_activations": fp8 | {"strategy": "tensor"}}
    model = llama(inner=40)  # The last of its blocks are cut short.
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": group}, ignore=["lm_head"]))
    for name, scale in model.named_parameters():
        if name.endswith("_scale"):
            scale.data.uniform_(0.001, 0.004)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return {name: weight.data for name, weight in model.named_parameters() if name.endswith("proj.weight")}


if __name__ == "__main__":
    for name, settings in BITSANDBYTES.items():
        torch.save(with_bitsandbytes(FOLDER / name, settings), FOLDER / name / "expected.pt")
    for name, scheme in COMPRESSED_TENSORS.items():
        torch.save(with_compressed_tensors(FOLDER / name, scheme), FOLDER / name / "expected.pt")
    for unneeded in FOLDER.glob("*/generation_config.json"):
        unneeded.unlink()
