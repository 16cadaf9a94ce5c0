"""Messages carry pictures as `{"size": [width, height], "shade": n}`.

Here they become pixels, and features become JSON.
"""

import io
from typing import Any

PIXEL_SAMPLES = 200


def picture(width: int, height: int, shade: int = 0) -> Any:
    """Sharp edges, on which resizing filters differ."""
    from PIL import Image  # A stack for text alone may lack it.

    pixels = bytes((37 * index + index * index // 7 + 101 * shade) % 256 for index in range(3 * width * height))
    return Image.frombytes("RGB", (width, height), pixels)


def png(image: Any) -> bytes:
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def with_pictures(value: Any, convert: Any = lambda image: image) -> Any:
    if isinstance(value, dict) and value.keys() == {"size", "shade"}:
        return convert(picture(value["size"][0], value["size"][1], value["shade"]))
    if isinstance(value, dict):
        return {key: with_pictures(item, convert) for key, item in value.items()}
    return [with_pictures(item, convert) for item in value] if isinstance(value, list) else value


def media_of(messages: list[dict[str, Any]], kind: str) -> list[Any]:
    parts = (part for message in messages if isinstance(message.get("content"), list) for part in message["content"])
    return [part[kind] for part in parts if part.get("type") == kind]


def summarise(features: Any) -> dict[str, Any]:
    """The grids, and an even sample of the pixels with their count."""
    summary: dict[str, Any] = {
        key: features[key].tolist() for key in ("image_grid_thw", "video_grid_thw") if key in features
    }
    for key in (key for key in ("pixel_values", "pixel_values_videos") if key in features):
        values = features[key].flatten()
        summary |= {f"{key} count": len(values), key: values[:: len(values) // PIXEL_SAMPLES | 1].tolist()}
    return summary
