from pathlib import Path

import certifi

from zeish_kernel.base import authorities


def test_a_host_with_only_a_folder_of_certificates_trusts_those(tmp_path, monkeypatch):
    pem = authorities.read([Path(certifi.where())]).partition("END CERTIFICATE-----\n")
    (tmp_path / "0123abcd.0").write_text(pem[0] + pem[1])
    monkeypatch.setattr(authorities, "_BUNDLES", ())
    monkeypatch.setenv("SSL_CERT_DIR", f"{tmp_path}/absent:{tmp_path}")
    for name in authorities.VARIABLES:
        monkeypatch.setenv(name, str(tmp_path / "absent"))
    assert authorities.read(authorities.files()) == pem[0] + pem[1]
