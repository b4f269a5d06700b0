import pytest

from deepseed_callbacks.governor import Governor


@pytest.fixture
def lighten(monkeypatch):
    """Under every="auto", steps 1, 2, 17, 33... are deep, 9, 25... ordinary, and the rest light, whatever they cost."""

    def lighten(watches=True):
        is_deep = Governor.is_deep

        def deep(self, index):
            return index < 2 or index % 16 == 0 if self._every == "auto" else is_deep(self, index)

        monkeypatch.setattr(Governor, "is_deep", deep)
        monkeypatch.setattr(Governor, "light_steps", lambda self, index: -index % 8 if self._may_lighten else 0)
        monkeypatch.setattr(Governor, "_plan", lambda self: setattr(self, "watches", watches))
        monkeypatch.setattr("deepseed_callbacks.skim._LONGEST_STRETCH_S", 1e9)

    return lighten
