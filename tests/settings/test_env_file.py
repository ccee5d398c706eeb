import os

import pytest

from zeish_kernel import settings
from zeish_kernel.errors import SettingsError


def load(root, name=".env", **options):
    return settings.load(root, arguments={"env_file": name, "envs": ["B=setting"]}, **options).envs


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_people_write_it_takes_nothing_from_the_host(tmp_path, monkeypatch, encoding):
    monkeypatch.setenv("SECRET", "hunter2")
    text = (
        '# größer\r\nexport A = "two words" # why\r\n\r\nB=${A}/${SECRET:-none}\r\nSECRET\r\nC="x\\ny"\r\nD='
    )
    (tmp_path / ".env").write_bytes(text.encode(encoding))
    assert load(tmp_path) == ("A=two words", "B=two words/none", "C=x\ny", "D=", "B=setting")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"A=1\n\nno-name=hunter2", "Line 3 of"),
        (b'A="hunter2', "Line 1 of"),
        ("A=é".encode("cp1252"), "save it as UTF-8"),
        (b"A=" + b"x" * (1 << 16), "at most 64 KiB"),
        (b"A=hunter2\nB=${HOME}", r"Line 2 of .* uses \$\{HOME\}, which no line above it sets"),
        (b"A=hunter2\n" + b"A=${A}${A}\n" * 99, "past 64 KiB"),
    ],
    ids=["name", "quote", "encoding", "size", "the host's", "doubling"],
)
def test_a_mistake_is_named_without_its_value(tmp_path, content, message):
    (tmp_path / ".env").write_bytes(content)
    with pytest.raises(SettingsError, match=message) as raised:
        load(tmp_path)
    assert "hunter2" not in str(raised.value)


def test_only_a_plain_file_under_the_root_is_read(tmp_path):
    (root := tmp_path / "project").mkdir()
    (tmp_path / "secrets").write_text("KEY=hunter2")
    (root / ".env").symlink_to("../secrets")
    (root / "up").symlink_to("..")
    os.mkfifo(root / "pipe")
    for name in (".env", "up/secrets", "../secrets", str(tmp_path / "secrets"), "pipe"):
        with pytest.raises(SettingsError, match="env_file"):
            load(root, name)
    assert load(root, "absent", warn=(warnings := []).append) == ("B=setting",)
    assert "doesn't exist" in warnings[0]
