"""The text of a file, in whichever encoding an editor or a spreadsheet saved it."""

import codecs
import gzip
import re
import zlib
from pathlib import Path

from tpufit.features.bad_files import bad_file

# UTF-32's marks come first, since one of them begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_SAVE_AS_UTF8 = "Save it again as UTF-8."


def read_text(path: Path) -> str:
    """The text with Unix line ends. Without a byte-order mark: UTF-8, else Windows-1252."""
    content = path.read_bytes()
    if content.startswith(b"\x1f\x8b"):
        try:
            content = gzip.decompress(content)
        except (OSError, EOFError, zlib.error) as error:
            raise bad_file(path, f"it cannot be read as gzip ({error})") from error
    if content.startswith(_WORKBOOKS):
        raise bad_file(path, "it is a workbook or an archive, not text", "Save it as CSV.")
    encoding = _encoding(content)
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content[: error.start].decode(encoding, "replace").count("\n") + 1
        problem = f"line {line:,} is not valid {encoding.removesuffix('-sig').upper()}"
        raise bad_file(path, problem, _SAVE_AS_UTF8) from error
    # Joined files have a mark on later lines too, and DOS ends a file with Ctrl-Z.
    text = text.replace("\ufeff", "").rstrip("\x1a\0")
    return re.sub(r"\r+\n|\r", "\n", text) if "\r" in text else text


def _encoding(content: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if content.startswith(mark):
            return encoding
    start = content[:4096]
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) / 8:
        return "utf-16-le" if odd > even else "utf-16-be"
    if content.isascii():
        return "utf-8"
    lenient = content.decode("utf-8", "ignore")
    invalid_bytes = len(content) - len(lenient.encode())
    valid_accents = len(lenient) - len(lenient.encode("ascii", "ignore"))
    # Windows-1252 is hardly ever valid UTF-8 by chance, so a mix is damage and is reported.
    return "cp1252" if invalid_bytes > 10 * valid_accents else "utf-8"
