"""What `torch.save` wrote, as plain lists. Nothing that a file names is imported or called, and torch is not needed."""

import io
import pickle
import struct
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

CODES = {"Float": "f", "Double": "d", "Half": "e", "BFloat16": "H", "Long": "q", "Int": "i", "Short": "h"}
CODES |= {"Char": "b", "Byte": "B", "Bool": "?"}
LARGEST = 100_000_000  # Bytes of the pickle, and of each tensor's storage.


class Inert:
    """In the place of any object but a tensor."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    __setstate__ = __setitem__ = append = extend = __call__ = __init__


class Tensor:
    def __init__(self, storage: Any, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *_: Any) -> None:
        self.storage, self.offset, self.shape, self.strides = storage, offset, shape, strides

    def tolist(self) -> list[Any]:
        """Of one with a single axis."""
        kind, data = self.storage()
        code, (count,), (stride,) = CODES[kind], self.shape, self.strides
        size = struct.calcsize(code)
        if count * size > len(data):
            raise ValueError("a tensor is larger than its storage")
        values = [struct.unpack_from(f"<{code}", data, (self.offset + n * stride) * size)[0] for n in range(count)]
        if kind == "BFloat16":  # The upper half of a float32.
            return [struct.unpack("<f", struct.pack("<I", bits << 16))[0] for bits in values]
        return values


class _Reader(pickle.Unpickler):
    def __init__(self, archive: zipfile.ZipFile) -> None:
        (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
        self.archive, self.folder, self.last = archive, name.removesuffix("data.pkl"), ("", b"")
        super().__init__(io.BytesIO(self._read("data.pkl")))

    def _read(self, name: str) -> bytes:
        if self.archive.getinfo(self.folder + name).file_size > LARGEST:
            raise ValueError(f"a part of it is larger than the limit of {LARGEST:,} bytes")
        if self.last[0] != name:  # A batch's rows are often views of one tensor.
            self.last = name, self.archive.read(self.folder + name)
        return self.last[1]

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name.endswith("Storage"):
            return name.removesuffix("Storage")
        return {"_rebuild_tensor_v2": Tensor, "OrderedDict": OrderedDict}.get(name) or type(name, (Inert,), {})

    def persistent_load(self, about: Any) -> Any:
        return lambda: (about[1], self._read(f"data/{about[2]}"))


def load(file: Path) -> Any:
    """Its tensors are read when they are asked for."""
    return _Reader(zipfile.ZipFile(file)).load()
