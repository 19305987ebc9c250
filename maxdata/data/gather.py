"""Lays pieces of documents into the six fields of a batch."""

from collections.abc import Sequence

import numpy as np

from maxdata.data.blocks import UNTRAINED

FIELDS = ("inputs", "inputs_position", "inputs_segmentation", "targets", "targets_position", "targets_segmentation")
PLACEHOLDER = -1

Batch = dict[str, np.ndarray]


def gather(rows: Sequence[Sequence[np.ndarray]], batch_rows: int, length: int, has_masks: bool = False) -> Batch:
    """Each row is a list of pieces; one without any is all padding. Rows after these are placeholders."""
    fields = _aligned_empty(len(FIELDS) * batch_rows * length).reshape(len(FIELDS), batch_rows, length)
    fields[:, len(rows) :] = PLACEHOLDER
    inputs, positions, segments, targets, target_positions, target_segments = (
        field[: len(rows)].reshape(-1) for field in fields
    )
    counting, zeros = np.arange(length, dtype=np.int32), np.zeros(length + 1, np.int32)
    runs, position_runs, segment_ids = [], [], []
    for pieces in rows:
        room = length
        for segment, tokens in enumerate(pieces, 1):
            runs.append(tokens)
            position_runs.append(counting[: len(tokens) - 1])
            segment_ids.append(segment)
            room -= len(tokens) - 1
        runs.append(zeros[: room + 1])  # Padding is one more piece, of zeros.
        position_runs.append(zeros[:room])
        segment_ids.append(0)
    if runs:
        np.concatenate([tokens[:-1] for tokens in runs], out=inputs, casting="unsafe")
        np.concatenate([tokens[1:] for tokens in runs], out=targets, casting="unsafe")
        np.concatenate(position_runs, out=positions)
        segments[:] = np.repeat(np.array(segment_ids, np.int32), list(map(len, position_runs)))
        target_positions[:], target_segments[:] = positions, segments
        if has_masks:
            target_segments[targets < 0] = 0
            inputs &= ~UNTRAINED
            targets &= ~UNTRAINED
    return dict(zip(FIELDS, fields, strict=True))


def _aligned_empty(size: int) -> np.ndarray:
    """XLA's CPU devices use memory that starts on a 64-byte boundary without copying it."""
    memory = np.empty(size + 16, np.int32)
    return memory[-memory.ctypes.data % 64 // 4 :][:size]
