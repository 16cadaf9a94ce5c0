"""Builders that expand media through the checkpoint's own processor."""

import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from transformers.image_utils import load_image

from rlref.errors import UsageError, first_line
from rlref.tokens.builder import ContinuousTokenBuilder, Features
from rlref.tokens.messages import Message, media_parts

IMAGE_SIZES = ("max_pixels", "min_pixels", "resized_height", "resized_width")  # As in qwen_vl_utils.
PER_TOKEN = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")  # They follow from the stream.


def open_image(source: Any) -> Image.Image:
    """From an image, an array, bytes, a path or a URL, or from the `{"bytes", "path"}` that datasets store."""
    if isinstance(source, dict):
        source = next((source[key] for key in ("bytes", "image", "path") if source.get(key) is not None), None)
    if hasattr(source, "shape"):
        return source
    try:
        if isinstance(source, bytes):
            return load_image(Image.open(io.BytesIO(source)))
        if isinstance(source, str | os.PathLike) and not str(source).startswith(("http://", "https://", "data:")):
            with Image.open(Path(str(source).removeprefix("file://")).expanduser()) as image:
                return load_image(image)
        return load_image(source)
    except (OSError, ValueError, TypeError, Image.DecompressionBombError) as error:
        name = "given as bytes" if isinstance(source, bytes) else str(source)[:200]
        problem = f"cannot read the image {name} ({first_line(error)})."
        raise UsageError(f"{problem} Give a path or a file's bytes.") from error


class VLContinuousTokenBuilder(ContinuousTokenBuilder):
    def __init__(
        self, tokenizer: Any, processor: Any, *, mm_processor_kwargs: dict[str, Any] | None = None, **options: Any
    ) -> None:
        super().__init__(tokenizer, **options)
        self.processor, self.mm_processor_kwargs = processor, dict(mm_processor_kwargs or {})

    @classmethod
    def supports_multimodal(cls) -> bool:
        return True

    @property
    def _renderer(self) -> Any:
        return self.processor if getattr(self.processor, "chat_template", None) else self.tokenizer

    def _encode(
        self, text: str, messages: Sequence[Message], features: Features | None, given: dict[str, Any] | None = None
    ) -> list[int]:
        media: dict[str, list[Any]] = {}
        for kind, source in media_parts(messages):
            media.setdefault(kind, []).append(source)
        media |= {
            kind: list(sources) for kind, sources in (given or {}).items() if sources is not None and len(sources)
        }
        if not media:
            return super()._encode(text, messages, features)

        output = self.processor(
            text=[text], add_special_tokens=False, return_tensors="pt", **self._arguments(media, text)
        )
        for key, value in output.items():
            if features is not None and key not in PER_TOKEN:
                features[key] = _joined(features[key], value) if key in features else value
        return output["input_ids"][0].tolist()

    def _arguments(self, media: dict[str, list[Any]], text: str) -> dict[str, Any]:
        for kind, sources in media.items():
            if any(source is None for source in sources):
                raise UsageError(f"A message has a {kind} part with nothing in it. Put the {kind} under {kind!r}.")
            placeholder = getattr(self.processor, f"{kind}_token", None)
            if placeholder and (count := text.count(str(placeholder))) != len(sources):
                raise UsageError(f"The chat template rendered {count} {placeholder} for {len(sources)} {kind} parts.")
        arguments = dict(self.mm_processor_kwargs)
        if "image" in media:
            arguments["images"] = [self._image(source) for source in media["image"]]
        if "audio" in media:
            arguments["audio"] = media["audio"]
        if videos := media.get("video"):
            if isinstance(videos[0], tuple):  # Frames that were sampled already, with their metadata.
                videos, metadata = map(list, zip(*videos, strict=True))
                arguments = {"video_metadata": metadata, "do_sample_frames": False, **arguments}
            arguments["videos"] = [
                list(map(open_image, video)) if isinstance(video, list) else video for video in videos
            ]
        return arguments

    def _image(self, source: Any) -> Any:
        """At the size that its own fields ask for, in whole tokens. The processor's limits still apply."""
        image, sizes = open_image(source), source if isinstance(source, dict) else {}
        if not any(sizes.get(key) for key in IMAGE_SIZES):
            return image
        from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

        images = self.processor.image_processor
        token = (getattr(images, "patch_size", None) or 1) * (getattr(images, "merge_size", None) or 1)
        asked = sizes.get("resized_height") or image.height, sizes.get("resized_width") or image.width
        height, width = smart_resize(*asked, token, sizes.get("min_pixels") or 1, sizes.get("max_pixels") or 2**40)
        return image.resize((width, height))


class QwenVLContinuousTokenBuilder(VLContinuousTokenBuilder):
    """The builder of Qwen's vision families, under verl's name. They need nothing of their own."""


def _joined(earlier: Any, later: Any) -> Any:
    """Qwen lists patches along the first axis. SmolVLM has a batch of one, with its tiles along the second."""
    if not isinstance(earlier, torch.Tensor):
        return [*earlier, *later]
    return torch.cat([earlier, later], dim=1 if earlier.dim() > 3 and len(earlier) == len(later) == 1 else 0)
