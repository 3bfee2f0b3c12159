"""Rotary positions whose frequencies depend on the longest text in a pass."""

from typing import Any


def frequency_switches(trunk: Any) -> list[int]:
    """The lengths, in rising order, past which a whole batch gets other frequencies.

    That is LongRoPE, as in Phi-3. Dynamic scaling begins only past the model's limit, which no pass exceeds.
    """
    config = trunk.config.get_text_config()
    stated = getattr(config, "rope_parameters", None) or {}
    of_each_kind_of_block = [own for own in stated.values() if isinstance(own, dict)] or [stated]
    longrope = [own for own in of_each_kind_of_block if own.get("rope_type") == "longrope"]
    return sorted({own["original_max_position_embeddings"] for own in longrope})
