"""Builds a model and fills it with a checkpoint's weights or dummy ones. A rank reads only its own shards."""

import logging
import math
import re
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import torch

from p2pkv.models.checkpoint import weight_files
from p2pkv.models.config import ModelConfig
from p2pkv.models.family import ModuleNames
from p2pkv.models.layers.matrix import Matrix
from p2pkv.models.layers.vocabulary import LM_HEAD_WEIGHT
from p2pkv.models.loading.arithmetic import Arithmetic, MatrixConverter
from p2pkv.models.loading.dummy import fill_dummy
from p2pkv.models.loading.fingerprint import Fingerprint
from p2pkv.models.loading.kv_scales import load_kv_scales, log_fp8_kv
from p2pkv.models.loading.matrices import find_matrix
from p2pkv.models.loading.stored import Piece, StoredTensors, cut_into_pieces, list_tensors, read_pieces
from p2pkv.models.model import Model
from p2pkv.models.shards import WeightShard, full_shape_of, slices_of
from p2pkv.ops.group import SINGLE_RANK, TensorParallelGroup
from p2pkv.ops.quantized import Weight
from p2pkv.protocol.errors import SetupError

log = logging.getLogger(__name__)

PROGRESS_SECONDS = 2
MAX_NAMES_LISTED = 5
# Matrices are read about this many elements at a time, and converted before the next are read. So a model
# that is quantized while it loads never needs the memory for all of its unquantized weights.
ELEMENTS_PER_BATCH = 1 << 31
_INPUT_SCALES = ".input_scale", "activation_scale"  # how the names of static scales for activations end


def load_model(
    config: ModelConfig,
    folder: Path | None,
    max_model_len: int,
    dtype: torch.dtype,
    device: torch.device,
    tp_group: TensorParallelGroup = SINGLE_RANK,
    expert_parallel: bool = False,
    has_fp8_kv: bool = False,
    arithmetic: Arithmetic | None = None,
) -> Model:
    """If `folder` is None, the model gets dummy weights. The arithmetic is by default the device's."""
    names = config.decoder.names
    stored = _find_tensors(folder, names) if folder else {}
    # As in transformers, a tied weight may be stored under either name, and storing both unties them.
    if config.tie_word_embeddings and LM_HEAD_WEIGHT in stored:
        embedding_weight = f"{names.embedding}.weight"
        if embedding_weight in stored:
            config = replace(config, tie_word_embeddings=False)
        else:
            stored[embedding_weight] = stored.pop(LM_HEAD_WEIGHT)

    arithmetic = arithmetic or Arithmetic.of(device, dtype)
    has_fp8_queries = has_fp8_kv and arithmetic is Arithmetic.FP8
    model = Model(
        config, max_model_len, dtype, device, tp_group, expert_parallel, has_fp8_kv, has_fp8_queries
    )
    converter = MatrixConverter(
        ops=model.ops,
        tp_group=tp_group,
        arithmetic=arithmetic,
        quantization=config.quantization,
        quantizes_weights=config.quantizes_while_loading or not folder,
    )
    kv_scale_names = load_kv_scales(model, stored)
    fingerprint = Fingerprint()
    modules = model.matrices()
    progress = _Progress(model)
    for matrix, weight in _read_files(model, stored, kv_scale_names) if folder else _make_dummies(model):
        fingerprint.add_matrix(matrix, modules[matrix], weight)
        matrix.weight = converter.convert(matrix, weight)
        progress.add(matrix)
    for shard in model.weight_shards():
        fingerprint.add_shard(shard)
    for module, attention in model.attention_modules().items():
        fingerprint.add_shard(WeightShard.unsplit(f"{module}.kv_scales", attention.kv_scales))
    model.finish_loading(fingerprint.digest(tp_group, device))
    converter.log_formats()
    if has_fp8_kv:
        log_fp8_kv(model, len(kv_scale_names))
    return model


class _Progress:
    """Logs the share of the matrices that is loaded, and the memory that the weights take so far."""

    def __init__(self, model: Model) -> None:
        self._total_elements = sum(math.prod(matrix.shape) for matrix in model.matrices())
        self._num_elements = 0
        self._num_bytes = sum(shard.tensor.nbytes for shard in model.weight_shards())
        self._logged_at = time.monotonic()

    def add(self, matrix: Matrix) -> None:
        self._num_elements += math.prod(matrix.shape)
        self._num_bytes += matrix.weight.nbytes
        if (
            self._num_elements == self._total_elements
            or time.monotonic() - self._logged_at > PROGRESS_SECONDS
        ):
            percent = 100 * self._num_elements // self._total_elements
            log.info("loading weights: %d%%, in %.2f GiB", percent, self._num_bytes / 2**30)
            self._logged_at = time.monotonic()


def _make_dummies(model: Model) -> Iterator[tuple[Matrix, Weight]]:
    """Fills the model's shards, and yields each matrix's weight."""
    for shard in model.weight_shards():
        fill_dummy(shard)
    for matrix, module in model.matrices().items():
        weight = torch.empty(matrix.shape, dtype=matrix.dtype, device=model.device)
        for part in matrix.parts:
            shard = WeightShard(f"{module}.{part.name}", weight[part.place], part.ranges)
            fill_dummy(shard.transposed() if part.is_stored_by_columns else shard)
        yield matrix, weight


def _read_files(
    model: Model, stored: StoredTensors, kv_scale_names: list[str]
) -> Iterator[tuple[Matrix, Weight]]:
    """Fills the model's shards, and yields each matrix's weight as it is stored."""
    shards = model.weight_shards()
    stored_matrices = {
        matrix: find_matrix(matrix, module, stored) for matrix, module in model.matrices().items()
    }
    needed_names = {shard.name for shard in shards}.union(kv_scale_names)
    for stored_matrix in stored_matrices.values():
        needed_names.update(stored_matrix.tensor_names())
    _check_names(needed_names, stored, model)

    pieces: list[Piece] = []
    for shard in shards:
        stored[shard.name].check(full_shape_of(shard.ranges))
        if shard.tensor.numel():
            pieces += cut_into_pieces(stored[shard.name], slices_of(shard.ranges), shard.tensor)
    for batch in _batches(stored_matrices):
        for matrix in batch:
            pieces += stored_matrices[matrix].start_reading(model.device)
        read_pieces(pieces)
        pieces = []
        for matrix in batch:
            yield matrix, stored_matrices[matrix].finish_reading()


def _batches(matrices: Iterable[Matrix]) -> list[list[Matrix]]:
    batches: list[list[Matrix]] = []
    num_elements = ELEMENTS_PER_BATCH
    for matrix in matrices:
        if num_elements >= ELEMENTS_PER_BATCH:
            batches.append([])
            num_elements = 0
        batches[-1].append(matrix)
        num_elements += math.prod(matrix.shape)
    return batches


def _check_names(needed_names: set[str], stored: StoredTensors, model: Model) -> None:
    if missing := needed_names - stored.keys():
        raise SetupError(f"the checkpoint lacks weights: {_list_some(missing)}")
    unused = {name for name in stored.keys() - needed_names if not _is_another_ranks_expert(name, model)}
    if input_scales := {name for name in unused if name.endswith(_INPUT_SCALES)}:
        log.info(
            "leaving %d static scales for activations unused: each token gets its own", len(input_scales)
        )
    if others := [stored[name].name for name in unused - input_scales]:
        # transformers ignores these too. A trainer's value head is one example.
        log.warning("ignoring weights that config.json has no place for: %s", _list_some(others))


def _is_another_ranks_expert(name: str, model: Model) -> bool:
    match = re.search(r"\.experts\.(\d+)\.", name)
    if not match or not model.mixtures:
        return False
    own = model.mixtures[0].local_experts
    return int(match[1]) < own.full_length and not own.start <= int(match[1]) < own.stop


def _find_tensors(folder: Path, names: ModuleNames) -> StoredTensors:
    skipped_prefixes = tuple(f"{module}." for module in names.skipped)
    tensors = {}
    for path in weight_files(folder):
        for tensor in list_tensors(path):
            name = _usual_name(tensor.name, names)
            # Old checkpoints store RoPE's tables, which follow from the config.
            if "rotary_emb." not in name and not name.startswith(skipped_prefixes):
                tensors[name] = tensor
    return tensors


def _usual_name(stored_name: str, names: ModuleNames) -> str:
    """A base model is saved without its prefix, and a model inside a wrapper with more prefixes."""
    prefix = f"{names.base_model}."
    name = stored_name
    while name.startswith((prefix, "language_model.")):
        _, _, name = name.partition(".")
    if name != LM_HEAD_WEIGHT:
        name = prefix + name
    for old, new in names.renames.items():
        name = name.replace(old, new)
    return name


def _list_some(names: Iterable[str]) -> str:
    ordered = sorted(names)
    text = ", ".join(ordered[:MAX_NAMES_LISTED])
    if len(ordered) > MAX_NAMES_LISTED:
        text += f" and {len(ordered) - MAX_NAMES_LISTED} more"
    return text
