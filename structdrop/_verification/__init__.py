"""The trials that a GPU kernel must pass before its first use. `_backends/first_use.py` says when they run.

A trial repeats a call's work on small, generated tensors that select the same kernels, and compares the
result with the reference's, which runs on the CPU. It uses neither the call's values nor its rate.
"""

from .._backends.first_use import TRIALS
from .._ops import add_relu, blocks, drop_add_relu, fusible_drop, gated_mask, mask, norm_add_relu, token_drop
from .._ops.attention import launch
from . import attention, planes, tokens

TRIALS.update(
    {
        blocks.drop_into: planes.of_drop,
        add_relu.add_relu_into: planes.of_add_relu,
        norm_add_relu.affine_add_relu_of: planes.of_affine_add_relu,
        drop_add_relu.drop_add_relu_into: planes.of_drop_add_relu,
        fusible_drop.draw_mask: planes.of_draw_mask,
        mask.apply_mask: planes.of_apply_mask,
        gated_mask.apply_gate_and_mask_into: planes.of_apply_gate_and_mask,
        token_drop.choose_and_drop: tokens.of_drop,
        token_drop.apply_choice: tokens.of_apply_choice,
        launch.forward: attention.of_forward,
        launch.backward: attention.of_backward,
    }
)
