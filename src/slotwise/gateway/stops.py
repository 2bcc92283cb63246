"""Stop strings, found in text that arrives in pieces."""

from slotwise.errors import InvalidInput


class Stops:
    """Holds back whatever may turn out to be the start of a stop string, so that none is ever passed on."""

    def __init__(self, stop: object) -> None:
        strings = [stop] if isinstance(stop, str) else stop or []
        if not isinstance(strings, list) or not all(isinstance(each, str) for each in strings):
            raise InvalidInput("stop must be a string or an array of strings")
        self.strings: list[str] = [each for each in strings if each]
        self.matched: str | None = None
        self._held = ""

    def feed(self, text: str) -> str:
        """The text that is now known to come before any stop. Once one has `matched`, there is no more."""
        if not self.strings:
            return text
        text, self._held = self._held + text, ""
        if found := [(at, len(each), each) for each in self.strings if (at := text.find(each)) >= 0]:
            cut, _, self.matched = min(found)
            return text[:cut]
        cut = min(_start_of_overlap(text, each) for each in self.strings)
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        """What was held back, now that no more text will come."""
        text, self._held = self._held, ""
        return text


def _start_of_overlap(text: str, stop: str) -> int:
    at = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
