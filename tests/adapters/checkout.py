"""The adapter of a stack that is one file, `tiny/__init__.py`, for the tests of `--source` and `--against`."""

import os

from rlconform.backends import Adapter, Unsupported


class Tiny(Adapter):
    package, is_stateless = "tiny", True

    def choose_builder(self, model_type, processor, **_):
        import tiny

        if log := os.environ.get("REQUESTS_LOG"):
            with open(log, "a") as file:  # noqa: PTH123
                print(tiny.__file__, file=file)
        if not hasattr(tiny, "is_multimodal"):
            raise Unsupported("the stack has no `is_multimodal`")
        multimodal = tiny.is_multimodal(model_type, processor)
        return {"classes": ["QwenVLContinuousTokenBuilder" if multimodal else "Text"], "multimodal": multimodal}
