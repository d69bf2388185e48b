"""Text files, as editors and spreadsheets save them."""

import os
import re
import unicodedata
from pathlib import Path

lazy from bs4.dammit import EncodingDetector, UnicodeDammit

# What other encodings turn into when read as Windows-1252: runs of accents, signs inside words, misplaced letters.
GARBLED = re.compile(
    r"[^\x00-\x7f\s]{3}|[ƒ†‡ˆ‰˜¤¦¨¬¯¸ðþýÐÞÝ]|[ÂÃ][^\w\x00-\x7f]|\w[ŠŒŽŸ¡¿¢£¥§¶±¹¼¾šž]|[³¹¼¾ì][a-z]|è[aiouk]"  # noqa: RUF001
)


def read_text(path: str | os.PathLike[str]) -> str:
    """Unicode or Western Windows text, with plain line ends and composed accents."""
    data = Path(path).expanduser().read_bytes()
    # A fixed order, since statistical detectors misread a file of a few words. XML may declare its own encoding.
    encodings = [EncodingDetector.find_declared_encoding(data) or "utf-8", "utf-8", "windows-1252"]
    decoded = UnicodeDammit(data, user_encodings=encodings)
    text, used = decoded.unicode_markup or "", decoded.original_encoding or "utf-8"
    known = used in encodings or (used.startswith("utf") and decoded.detector.sniffed_encoding)
    if not known or "\0" in text or (used in ("windows-1252", "iso-8859-1") and GARBLED.search(text)):
        raise ValueError(f"{path} is not UTF-8 text, and its encoding is unclear. Save it again as UTF-8.")
    return unicodedata.normalize("NFC", text).replace("\r\n", "\n").replace("\r", "\n")
