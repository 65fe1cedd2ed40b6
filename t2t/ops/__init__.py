"""Sequence ops. Everything is batch-major with lengths beside it, and padding is never read.

Importing this compiles nothing: each library of kernels is built when it is first used.
"""

from t2t.ops.automata import (
    Automaton,
    ctc_automaton,
    forward_backward,
    hmm_automaton,
    segmental_forward_backward,
    viterbi,
)
from t2t.ops.chunking import chunk, unchunk
from t2t.ops.ctc import ctc_beam_search, ctc_greedy_decode, ctc_loss, ctc_loss_and_skipped
from t2t.ops.edit_distances import (
    edit_distance,
    edit_distance_first_row,
    edit_distance_next_row,
    edit_distance_next_row_reduced,
    optimal_completion_edit_distance,
    optimal_completion_edit_distance_per_successor,
)
from t2t.ops.loader import load
from t2t.ops.ranges import ranges_to_dense
from t2t.ops.recurrent import lstm
from t2t.ops.recurrent_2d import lstm_2d
from t2t.ops.sparse_targets import SparseTargets
from t2t.ops.transducer import transducer_joint_loss, transducer_loss

__all__ = [
    "Automaton",
    "SparseTargets",
    "chunk",
    "ctc_automaton",
    "ctc_beam_search",
    "ctc_greedy_decode",
    "ctc_loss",
    "ctc_loss_and_skipped",
    "edit_distance",
    "edit_distance_first_row",
    "edit_distance_next_row",
    "edit_distance_next_row_reduced",
    "forward_backward",
    "hmm_automaton",
    "load",
    "lstm",
    "lstm_2d",
    "optimal_completion_edit_distance",
    "optimal_completion_edit_distance_per_successor",
    "ranges_to_dense",
    "segmental_forward_backward",
    "transducer_joint_loss",
    "transducer_loss",
    "unchunk",
    "viterbi",
]
