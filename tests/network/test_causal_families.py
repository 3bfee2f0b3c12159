"""Every causal family in transformers gives an unbatched pass's states with the fast paths on, or is named."""

from dataclasses import replace

import pytest
import torch

import layerprobe as lp
from tests import families, oracles, tiny
from tests.internals import (
    KNOWN_SAFE,
    PACKED_ROW,
    PART_NAMES,
    OneDnnLinear,
    kernels,
    network_of,
    packing_warning,
)
from tests.internals import runner as runners


def by_family(reasons):
    return {family: reason for reason, names in reasons.items() for family in names.split()}


NOT_BUILT = by_family(
    {
        "it reads another model's states, not tokens": "gemma4_assistant gemma4_unified_assistant",
        "it generates audio codes from a text encoder's states": "musicgen musicgen_melody",
        "its image tower needs timm; its text side is tested": "gemma3n",
        "it reads bytes in patches, through four networks that do not shrink together": "blt",
    }
)
REFUSED = by_family(
    {
        # Several residual streams, a prompt of its own, or tokens before the batch.
        "do not hold one vector for each token": "deepseek_v4 gemma3n_text hy_v4 cpmant xlnet",
        # Blocks that loop, or that count as two.
        "no list of blocks that runs": "dory hrm_text longcat_flash",
        # The decoder alone of an encoder-decoder. The whole model is probed at its encoder.
        "DecoderWrapper": "bart bigbird_pegasus blenderbot blenderbot-small marian mbart mvp pegasus plbart "
        "prophetnet trocr",
    }
)
PROBED = [family for family in families.CAUSAL_FAMILIES if family not in NOT_BUILT | REFUSED]

_IDS = torch.randint(10, 600, (200,), generator=torch.Generator().manual_seed(0)).tolist()
# The longest text that is packed; one that branches from another; and two strangers that need padding.
TEXTS = [_IDS[:PACKED_ROW], _IDS[130:150], _IDS[130:135] + _IDS[150:160], _IDS[160:169], _IDS[170:172]]

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def tokenizer():
    return tiny.tokenizer()


def states_of(runner, texts, sites):
    """For each site, [all the texts' tokens, width]."""
    found = {
        member: {site: states[site][place] for site in sites}
        for batch, states in runner.states(texts, sites)
        for member, place in zip(batch.members, batch.places, strict=True)
    }
    return {site: torch.cat([found[member][site] for member in sorted(found)]).numpy() for site in sites}


@pytest.mark.parametrize("family", PROBED)
def test_the_fast_paths_equal_an_unbatched_pass(family, tokenizer, monkeypatch):
    if torch.backends.mkldnn.is_available():
        monkeypatch.setattr(
            kernels, "fastest_packing", lambda _, rows: lambda plain: OneDnnLinear(plain, rows)
        )
    network = families.build(family)
    model = network_of((network, tokenizer))
    assert model.layout.causal
    last = lp.Site(model.layout.depth)
    parts = [lp.Site(layer, kind) for kind in PART_NAMES for layer in model.layout.layers_with(kind)]
    runner = runners.tuned_runner(model)
    found = states_of(runner, TEXTS, [last, *parts])

    # For these, transformers gives the whole model, head and all, as its base model.
    trunk = network.model if family in ("llama4", "llama4_text", "mllama") else network.base_model
    with torch.no_grad():
        alone = [trunk(input_ids=torch.tensor([ids]), use_cache=False) for ids in TEXTS]
    expected = torch.cat([output.last_hidden_state[0] for output in alone]).numpy()
    assert oracles.relative_error(found[last], expected) < 1e-4
    start = sum(map(len, TEXTS[:2]))
    for site, branch in states_of(runners.plain_runner(model), TEXTS[2:3], [last, *parts]).items():
        assert abs(found[site][start : start + len(branch)] - branch).max() <= 1e-4 * abs(branch).max(), site

    if family in KNOWN_SAFE and not runner.packs:
        assert_packing_fails_loudly(model)


def assert_packing_fails_loudly(model):
    with pytest.raises((RuntimeError, ValueError)):
        states_of(replace(runners.plain_runner(model), packs=True), TEXTS, [lp.Site(model.layout.depth)])


def test_falcon_with_alibi_was_never_packed(tokenizer):
    assert_packing_fails_loudly(network_of((families.build("falcon", alibi=True), tokenizer)))


@pytest.mark.parametrize("family", REFUSED)
def test_the_others_are_refused_with_the_reason(family, tokenizer):
    with pytest.raises(lp.LayerprobeError, match=f"Cannot find the layers .*{REFUSED[family]}"):
        network_of((families.build(family), tokenizer))


def test_an_old_run_is_doubted_unless_its_architecture_is_known_to_be_safe():
    assert set(PROBED) > KNOWN_SAFE
    for architecture in ("lfm2", "qwen3_5_text", "granitemoehybrid", "rwkv", "mpt", "someones_own", None):
        assert "Sweep again" in packing_warning(architecture, True)
    assert "padding" in packing_warning("convbert", False)
    for architecture, causal in (("gpt2", True), ("bloom", True), ("deberta", False), (None, None)):
        assert packing_warning(architecture, causal) is None
