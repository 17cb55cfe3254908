"""What an adapter did in its kernel's place, and so left untested. The reports say so."""

_NOTED: set[str] = set()


def note(feature: str) -> None:
    _NOTED.add(feature)


def take() -> list[str]:
    """What was noted since the last call."""
    noted = sorted(_NOTED)
    _NOTED.clear()
    return noted
