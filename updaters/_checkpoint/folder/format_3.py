"""The files of format 3, which has only torch's pickle for a table of contents, and no checksums of ours."""

import io
import pickle
import pickletools
import re
import zipfile
from typing import Any

from ..transaction import Damaged
from .contents import DTYPES, HEADER, Chunk, Contents, Entry, checked

_PIECE = 2**20


class _Record:
    """Stands for any of torch's classes, whose fields differ from one version to the next."""

    state: Any = None

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    """It imports nothing, and calls nothing but `list` and `_Record`."""

    def find_class(self, module: str, name: str) -> Any:
        if (full := f"{module}.{name}") in DTYPES:
            return full
        if full == "torch.Size":
            return list
        if full.startswith(("torch.distributed.checkpoint.", "torch.serialization._get_layout", "pathlib.")):
            return _Record
        raise ImportError(full)


def read_contents(data: bytes, name: str) -> Contents:
    try:
        metadata = _unpickle(data).state
        is_ours = HEADER in metadata["state_dict_metadata"]
        contents = checked(_contents(metadata), name) if is_ours else None
    except ImportError as error:
        raise ValueError(f"its file {name} is damaged or would run code, since it names {error}") from None
    except Exception as error:  # A damaged pickle can raise anything.
        raise Damaged(f"its file {name} is cut short or has changed") from error
    if contents is None:
        raise ValueError(
            f"updater.save() did not write it, or its file {name} is damaged. If torch.distributed.checkpoint wrote "
            "it, load it with that"
        )
    return contents


def is_intact(value: Any, length: int) -> bool:
    """Each value is a zip archive, with checksums that `torch.load` does not look at."""
    try:
        with zipfile.ZipFile(value) as archive:
            for record in archive.infolist():
                # torch would leave the memory for a record unfilled if it took that for a folder.
                if not record.file_size == record.compress_size <= length or record.external_attr:
                    return False
                with archive.open(record) as file:
                    while record.CRC and file.read(_PIECE):  # It is 0 after `set_crc32_options(False)`.
                        pass
    except Exception:
        return False
    return True


def _unpickle(data: bytes) -> Any:
    """The unpickler would take the memory for any length or position that it is told, so those are looked at first."""
    file = io.BytesIO(data)
    for opcode, argument, _ in pickletools.genops(file):
        if opcode.name.endswith("PUT") and argument > len(data):  # type: ignore[operator]
            raise ValueError(argument)
    record = _Unpickler(io.BytesIO(data)).load()
    if file.read(1):
        raise ValueError("It goes on after its end.")
    return record


def _contents(metadata: dict[str, Any]) -> Contents:
    token, places = metadata["storage_meta"].state["save_id"], {}
    for index, place in ((key.state, value.state) for key, value in metadata["storage_data"].items()):
        (writer,) = re.findall(rf"^updaters-{re.escape(token)}-(\d+)\.distcp$", place["relative_path"])
        where = int(writer), int(place["offset"]), int(place["length"]), None
        places[(index["fqn"], *index.get("offset", ()))] = where
    entries = {}
    for key, record in metadata["state_dict_metadata"].items():
        form = record.state or {"size": [], "chunks": None}
        boxes = [x.state for x in form["chunks"]] if record.state else [{"offsets": [], "sizes": []}]
        chunks = [Chunk(x["offsets"], x["sizes"], *places.pop((key, *x["offsets"]))) for x in boxes]
        dtype = form["properties"].state[0] if record.state else None
        entries[key] = Entry(list(metadata["planner_data"][key]), dtype, form["size"], chunks)
    ends: dict[int, int] = {}
    for chunk in sorted((x for entry in entries.values() for x in entry.chunks), key=lambda x: x.start):
        if chunk.start != ends.get(chunk.writer, 0):
            raise ValueError("Its values do not follow one another.")
        ends[chunk.writer] = chunk.start + chunk.length
    if places:
        raise ValueError("It has values that belong to no key.")
    return Contents(3, token, entries)
