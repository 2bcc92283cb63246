"""How deep a JSON value goes."""


def nests_beyond(value: object, depth: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return depth == 0 or any(nests_beyond(item, depth - 1) for item in items)
