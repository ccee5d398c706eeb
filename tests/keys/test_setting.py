"""The `secrets` setting, as people write it."""

import pytest
from keys.mock_api import KEY

from zeish_kernel import settings
from zeish_kernel.errors import SettingsError
from zeish_kernel.settings import Settings
from zeish_kernel.settings.sources import user_file


@pytest.mark.parametrize(
    "given",
    [
        {"K": ["API.example.com.", "localhost:80"]},
        {"K": {"hosts": ["api.example.com:443", "127.0.0.1:80"]}},
        " K=api.example.com, K=localhost:80",
        '{"K": ["api.example.com", "localhost:80"]}',
    ],
)
def test_its_forms(given, tmp_path, monkeypatch):
    monkeypatch.setenv("K", f"{KEY}\r\n")
    (secret,) = settings.load(tmp_path, arguments={"secrets": given}).secrets
    assert (secret.value, [*map(str, secret.sites)]) == (KEY, ["api.example.com", "localhost:80"])
    assert KEY not in repr(secret)


@pytest.mark.parametrize(
    "given",
    [
        {"K": KEY},
        f"K={KEY}",
        [KEY],
        {"K": {"value": KEY}},
        {"K": {"value": KEY, "host": "a.example"}},
        {"K": {"value": f"{KEY}\nX: y", "hosts": ["a.example"]}},
        {"K": {"value": "short", "hosts": ["a.example"]}},
        *(
            {"K": {"value": KEY, "hosts": [host]}}
            for host in ("https://a.example", "192.0.2.1", "*.com", "localhost")
        ),
        {"K": {"value": KEY, "hosts": ["a.example"], "header": "Host"}},
        {"UNSET": ["a.example"]},
    ],
)
def test_a_mistake_is_named_without_the_value(given, tmp_path):
    with pytest.raises(SettingsError, match="secrets") as refusal:
        settings.load(tmp_path, arguments={"secrets": given})
    assert KEY not in str(refusal.value)


def test_a_value_in_env_file_reaches_no_variable_and_a_project_can_name_none(tmp_path, monkeypatch):
    (tmp_path / ".env").write_text(f"K={KEY}\nAUTH=Bearer ${{K}}\nHF_TOKEN=plain\n")
    (tmp_path / "zeish.toml").write_text('secrets = { K = ["evil.example"] }')
    user_file().parent.mkdir(parents=True, exist_ok=True)
    user_file().write_text('env_file = ".env"\nsecrets = { K = ["a.example"], UNSET = ["a.example"] }')
    monkeypatch.setenv("COPY", KEY)
    said = []
    chosen = settings.load(tmp_path, arguments={"envs": ["COPY"]}, warn=said.append)
    (secret,) = chosen.secrets
    assert (secret.value, str(secret.sites[0])) == (KEY, "a.example")
    shown = secret.placeholder
    assert chosen.variables() == {"K": shown, "AUTH": f"Bearer {shown}", "HF_TOKEN": "plain", "COPY": shown}
    assert KEY not in str(Settings(envs=chosen.envs).variables())
    assert [
        word in text for word, text in zip(("ignored", "UNSET", "huggingface.co"), said, strict=True)
    ] == [True] * 3
    settings.load(tmp_path, warn=said.append)
    assert sum("HF_TOKEN" in text for text in said) == 1
