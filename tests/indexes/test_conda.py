"""Which conda channels a build is given."""

import pytest

from zeish_kernel.indexes import conda, host


@pytest.fixture
def address(tmp_path, monkeypatch):
    monkeypatch.setattr(conda, "_FILES", [str(tmp_path / "condarc")])
    monkeypatch.setattr(conda, "_default_alias", lambda: "")
    monkeypatch.setenv("PIXI_HOME", str(tmp_path))
    for name in ("CONDA_CHANNELS", "CONDA_CHANNEL_ALIAS"):
        monkeypatch.delenv(name, raising=False)

    def find(channel):
        channels = conda.read()
        return channels.address(channel, host.read(channels.indexes()))

    return find


def test_with_no_settings_a_channel_stays_as_it_is_written(address, tmp_path):
    (tmp_path / "condarc").write_text("[not: yaml")
    assert [address("conda-forge"), address("https://lock.test/bio/")] == [
        "conda-forge",
        "https://lock.test/bio",
    ]


def test_names_and_a_locks_addresses_follow_the_users_mirrors(address, tmp_path):
    (tmp_path / "condarc").write_text(
        "channel_alias: https://all.corp/conda\nchannels: [https://own.corp/bio]\n"
    )
    (tmp_path / "config.toml").write_text('[mirrors]\n"https://lock.test/geo" = ["https://pixi.corp/geo"]')
    assert (
        address("conda-forge")
        == address("https://lock.test/conda-forge")
        == "https://all.corp/conda/conda-forge"
    )
    assert address("bio") == address("https://lock.test/bio") == "https://own.corp/bio"
    assert address("https://lock.test/geo") == "https://pixi.corp/geo"


def test_a_channels_secrets_stay_on_the_host(address, tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN", "secret")
    (tmp_path / "condarc").write_text(
        "channels: ['https://a.corp/t/${TOKEN}/one', 'https://me:secret@b.corp/two']"
    )
    for name in ("one", "two"):
        assert address(name).startswith(f"http://{host.LOCAL}:") and "secret" not in address(name)


def test_the_users_channels_follow_a_projects_unless_it_says_no():
    assert conda.Channels().chosen(["pytorch"]) == ["pytorch", "conda-forge"]
    channels = conda.Channels(own=("bio", "defaults"), defaults=("https://own.corp/main",))
    assert channels.chosen(["defaults"]) == ["https://own.corp/main", "bio"]
    assert channels.chosen(["pytorch", "nodefaults"]) == ["pytorch"]
