"""The ids of responses and of their output items. An item's id holds its response's, so the store needs no index."""

_KEY_CHARACTERS = 32


def response_id(key: str) -> str:
    return f"resp_{key}"


def item_id(prefix: str, key: str, index: int) -> str:
    return f"{prefix}_{key}{index:02x}"


def response_id_of_item(item_id: str) -> str:
    _, _, key_and_index = item_id.partition("_")
    return response_id(key_and_index[:_KEY_CHARACTERS])
