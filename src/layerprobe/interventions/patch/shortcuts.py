"""Finding the shortcuts that leave a model's answers as they are."""

from dataclasses import fields, replace
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from layerprobe.interventions.patch.passes import Engine, Passes, Replacements, Shortcuts
from layerprobe.interventions.patch.questions import Question
from layerprobe.models.clone import has_patched_forward, has_user_hooks
from layerprobe.models.fast.proof import agree_in_float32
from layerprobe.models.model import Model
from layerprobe.models.sites import trial_ids
from layerprobe.site import Site

_TRIAL_TOKENS = 20


def proved_shortcuts(model: Model) -> Shortcuts:
    """Each is tried on top of those before it. A user's hooks expect whole passes, and get them."""
    proved = Shortcuts()
    if has_user_hooks(model.network) or has_patched_forward(model.network):
        return proved
    plain = cache(partial(_trial_logits, model, proved))
    for shortcut in fields(Shortcuts):
        if shortcut.name == "skip_blocks" and not model.can_resume:
            continue
        candidate = replace(proved, **{shortcut.name: True})
        if agree_in_float32(plain, partial(_trial_logits, model, candidate)):
            proved = candidate
    return proved


def _trial_logits(model: Model, shortcuts: Shortcuts) -> Tensor:
    """[sites, lookups] on a case built to break them.

    A recurrence or a convolution needs more of a prefix than keys and values. Positions, ALiBi and a sliding
    window must count a prefix that is not run. Rows of unequal length share a batch, in another order than
    they were first run in.
    """
    ids = trial_ids(model.trunk, min(_TRIAL_TOKENS, model.max_tokens or _TRIAL_TOKENS))[0].tolist()
    middle = len(ids) // 2
    questions = {
        0: Question.of(ids[::-1][: middle + 2], ids[:1], ids[2:3]),
        1: Question.of(ids[:-2], ids[3:4], ids[1:2]),
        2: Question.of(ids[1:4], ids[4:6], ids[:2]),
    }
    sites = [Site(model.sites.depth // 2), Site(model.sites.depth - 1)]
    passes = Passes(Engine(model, shortcuts, 4 * len(ids)), questions, sites)
    asked, positions = np.array([(0, middle), (1, middle), (1, len(ids) - 4), (2, 1)]).T
    logits = []
    for site in sites:
        states = torch.randn(len(asked), model.width(site), generator=torch.Generator().manual_seed(0))
        logits.append(passes.logits(site, Replacements(asked, positions, np.zeros_like(asked), states)))
    return torch.stack(logits)
