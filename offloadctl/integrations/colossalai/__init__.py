"""ColossalAI's Gemini, with offloadctl deciding where each rank's bytes live."""

from offloadctl.integrations.colossalai.seams import require_seams

require_seams()

from offloadctl.integrations.colossalai.plugin import OffloadGeminiPlugin  # noqa: E402

__all__ = ["OffloadGeminiPlugin"]
