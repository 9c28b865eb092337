"""The checkpoints of SGLang's tests, but smaller: the interpreter runs a program for each token and index head."""

import functools
from unittest import mock

from ..sglang import checkpoint
from ..small_models import small_model

NEW_TOKENS, DRAFT_STEPS, verify_steps = checkpoint.NEW_TOKENS, checkpoint.DRAFT_STEPS, checkpoint.verify_steps
CONTEXT, TOPK = 128, 32
PROMPT_LENS = (50, CONTEXT - NEW_TOKENS)  # the second ends at the context limit, which is its table's too


def write(folder, name):
    smaller = functools.partial(small_model, index_n_heads=8, index_topk=TOPK)
    with mock.patch.multiple(checkpoint, CONTEXT=CONTEXT, PROMPT_LENS=PROMPT_LENS, small_model=smaller):
        checkpoint.write(folder, name)
