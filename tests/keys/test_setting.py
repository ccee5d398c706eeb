"""The `secrets` setting, as people write it."""

import pytest
from keys.mock_api import KEY

from zeish_kernel import settings
from zeish_kernel.errors import SettingsError
from zeish_kernel.sandboxes.origin import Origin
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


@pytest.mark.parametrize("others", [{}, {"B": {"value": "another-value", "hosts": ["b.example"]}}])
def test_a_list_that_replaces_another_lets_none_of_its_keys_in(others, tmp_path):
    (tmp_path / ".env").write_text(f"K={KEY}\nAUTH=Bearer {KEY}\n")
    user_file().parent.mkdir(parents=True, exist_ok=True)
    user_file().write_text('env_file = ".env"\nsecrets = { K = ["a.example"] }')
    for envs in (None, {"K": KEY}):
        origin = Origin("", "", {"secrets": others, **({"envs": envs} if envs else {})}, 0)
        for _ in ("created", "woken"):
            chosen = settings.load(tmp_path, arguments=origin.settings)
            origin.take_secrets(chosen)
            assert [one.name for one in chosen.secrets] == [*others] and chosen.masked_envs
            assert [name for name, value in chosen.variables().items() if KEY in value] == [*(envs or ())]


def test_a_value_that_is_an_argument_comes_before_the_hosts_and_is_not_stored(tmp_path, monkeypatch):
    monkeypatch.setenv("K", "the-hosts-own-key")
    origin = Origin("", "", {"secrets": {"K": ["a.example"]}, "envs": {"K": KEY}}, 0)
    origin.take_secrets(chosen := settings.load(tmp_path, arguments=origin.settings))
    assert chosen.secrets[0].value == KEY and KEY not in str(stored := origin.without_values().settings)
    assert stored["secrets"] == {"K": {"hosts": ["a.example"], "value": None}}
