import unicodedata

import pytest

from subreg_lib.data.text import read_text

WESTERN = [
    "bée",
    "é",
    "niño\npájaro",
    "Éléphant\nZèbre",
    "œuf",
    "Größe",
    "maçã",
    "smörgås\nræv",
    "5µm",
    "l\u2019été",
]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_short_accented_names_come_out_right(tmp_path, encoding):
    for text in WESTERN:
        (tmp_path / "names.txt").write_text(text, encoding, newline="\r\n")
        assert read_text(tmp_path / "names.txt") == text


def test_unicode_is_never_second_guessed_and_accents_are_composed(tmp_path):
    text = "猫\nщиж\nkočka\nżółw\nbée"
    (tmp_path / "names.txt").write_text(unicodedata.normalize("NFD", text), "utf-8", newline="\r")
    assert read_text(tmp_path / "names.txt") == text


@pytest.mark.parametrize(
    "content",
    [
        "кот".encode("cp1251"),
        "γάτα".encode("cp1253"),
        "żółw".encode("cp1250"),
        "kočka".encode("cp1250"),
        "kuş".encode("cp1254"),
        "ねこ".encode("cp932"),
        "猫\n狗".encode("gbk"),
        "bée".encode("mac_roman"),
        "Möwe".encode("mac_roman"),
        "ant".encode("utf-16-le"),
        "bée\n".encode() + "bée".encode("cp1252"),
    ],
)
def test_other_encodings_are_refused_and_not_garbled(tmp_path, content):
    (tmp_path / "names.txt").write_bytes(content)
    with pytest.raises(ValueError, match=r"names\.txt is not UTF-8"):
        read_text(tmp_path / "names.txt")
