"""Sorts a checkpoint's tensors into quantised weights and plain tensors, by its config."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import jax.numpy as jnp

from jax_cutlass._src.quantized.loading import (
    bitsandbytes,
    compressed_tensors,
    fp8,
    gptq_awq,
    modelopt,
    mxfp4,
)
from jax_cutlass._src.quantized.loading.folder import Entry, Json, read_json
from jax_cutlass._src.quantized.loading.weight import Weight, require

_SCHEMES = {
    "awq": gptq_awq.awq_weights,
    "bitsandbytes": bitsandbytes.weights,
    "compressed-tensors": compressed_tensors.weights,
    "fp8": fp8.weights,
    "gptq": gptq_awq.gptq_weights,
    "modelopt": modelopt.weights,
    "mxfp4": mxfp4.weights,
}
# Older writers keep their settings in a file of their own, and leave out the method.
_CONFIG_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq"}
# These models' Conv1D layers are (K, N), although they are quantised as Linear layers.
_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt")
_CONV1D = re.compile(r"\.(c_attn|q_attn|c_proj|c_fc)\.weight$")
_ACTIVATION_SCALE = re.compile(r"(input|output|activation|k|v|kv)_(global_)?(scale|zero_point)")
_CACHE_SCALE = re.compile(r"\.[qkv]_(global_)?(scale|zero_point)$")
_PART_OF_A_WEIGHT = re.compile(
    r"(qweight|qzeros|weight_(packed|scale|scale_2|scale_inv|zero_point|global_scale)"
    r"|\.SCB|\.absmax|_proj_(blocks|scales))$"
)


@contextlib.contextmanager
def reading(what: object) -> Iterator[None]:
    """Names the culprit in the errors that malformed settings and tensors cause."""
    try:
        yield
    except KeyError as error:
        raise ValueError(f"cannot read {what}: it lacks {error}") from error
    except (ValueError, TypeError, AttributeError, ZeroDivisionError, re.error) as error:
        raise ValueError(f"cannot read {what}: {error}") from error


def sort_tensors(folder: Path, entries: Mapping[str, Entry]) -> tuple[list[Weight], list[str]]:
    """Returns the quantised weights and the names of the plain tensors. It reads no tensor."""
    model = read_json(folder / "config.json") if (folder / "config.json").exists() else {}
    weights: list[Weight] = []
    with reading(f"the quantization_config of {folder}"):
        if config := _quantization_config(folder, model):
            require("quant_method", config.get("quant_method"), *_SCHEMES)
            weights = list(_SCHEMES[config["quant_method"]](config, entries))
    if model.get("model_type") in _CONV1D_MODELS:
        weights = [x._replace(transposed=False) if _CONV1D.search(x.name) else x for x in weights]
    rest = dict(entries)
    for weight in weights:
        for suffix in weight.required:
            if weight.prefix + suffix not in entries:
                raise ValueError(
                    f"{folder} lacks {weight.prefix + suffix}, without which {weight.name} cannot "
                    "be read; check that its files and its config belong together"
                )
        for suffix in (*weight.required, *weight.optional):
            rest.pop(weight.prefix + suffix, None)
    return weights, _plain_names(rest, weights, config)


def _quantization_config(folder: Path, model: Json) -> Json:
    for part in (model, model.get("text_config") or {}):
        if config := part.get("quantization_config") or part.get("compression_config"):
            return dict(config)
    for name, method in _CONFIG_FILES.items():
        if (folder / name).exists():
            return {"quant_method": method} | read_json(folder / name)
    return {}


def _plain_names(rest: Mapping[str, Entry], weights: list[Weight], config: Json) -> list[str]:
    """Returns the remaining names without activations' scales, or refuses one that is not plain."""
    layers = {x.name.removesuffix(".weight") for x in weights if x.name.endswith(".weight")}
    split = [(name, *name.rpartition(".")[::2]) for name in rest]
    with_scales = {layer for _, layer, last in split if "scale" in last}
    method, names = config.get("quant_method"), []
    for name, layer, last in split:
        if layer in layers and _ACTIVATION_SCALE.fullmatch(last):
            continue
        if config.get("kv_cache_scheme") and _CACHE_SCALE.search(name):
            continue
        dtype = rest[name].dtype
        is_integer_weight = last == "weight" and jnp.issubdtype(dtype, jnp.integer)
        holds_codes = is_integer_weight or dtype.name.startswith("float8")
        if (
            _PART_OF_A_WEIGHT.search(name)
            or (holds_codes and (method or layer in with_scales))
            or (layer in layers and not last.endswith("bias"))
            or (method == "awq" and last == "scales")  # They divide an activation.
        ):
            if method:
                cause = f'"{method}" does not account for it; use a checkpoint in another scheme'
            else:
                cause = "there is no quantization_config; download the model's config.json"
            raise ValueError(
                f"{name} in {rest[name].path} belongs to a quantised layer, but {cause}"
            )
        names.append(name)
    return names
