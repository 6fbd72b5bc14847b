"""Files that claim whatever a test likes, with right checksums."""

import io
import json
import zipfile


def archive(records, compression=zipfile.ZIP_STORED):
    result = io.BytesIO()
    with zipfile.ZipFile(result, "w", compression) as file:
        for name, content in records.items():
            file.writestr(f"archive/{name}", content)
    return result.getvalue()


def records_of(content):
    with zipfile.ZipFile(io.BytesIO(content)) as file:
        return {name.partition("/")[2]: file.read(name) for name in file.namelist()}


def safetensors_file(header, data=b""):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def parts_of(content):
    """A safetensors file's header and data."""
    start = 8 + int.from_bytes(content[:8], "little")
    return json.loads(content[8:start]), content[start:]
