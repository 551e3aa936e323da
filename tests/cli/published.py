"""Releases on a test's mock hub, and a catalog that names them."""

from __future__ import annotations

import hashlib
import json
import ssl
import subprocess
from pathlib import Path
from typing import Any

from harness import ProgramTest
from mock_hub import MockHub

REPOSITORY, REVISION = "tester/models", "0123456789abcdef0123456789abcdef01234567"


def address_of(path: str) -> str:
    return f"/{REPOSITORY}/resolve/{REVISION}/{path}"


class HubTest(ProgramTest):
    def setUp(self) -> None:
        super().setUp()
        self.releases: list[dict[str, Any]] = []
        self.models_dir = self.folder / "home" / "models"
        self.catalog = self.folder / "catalog.json"
        self.models_dir.parent.mkdir()
        (self.models_dir.parent / "config.json").write_text(json.dumps({"catalog": str(self.catalog)}))

    def publish(self, name: str, files: dict[str, bytes], **claims: object) -> None:
        """`claims` replace what the catalog says of the first file."""
        entries: list[dict[str, object]] = []
        for path, data in files.items():
            self.hub.files[address_of(path)] = data
            entries.append({"path": path, "size": len(data), "sha256": hashlib.sha256(data).hexdigest()})
        entries[0] |= claims
        self.releases = [release for release in self.releases if release["name"] != name]
        source = {"repository": REPOSITORY, "revision": REVISION}
        self.releases.append({"name": name, "licence": "Test Licence 1.0", **source, "files": entries})
        self.catalog.write_text(json.dumps({"version": 1, "releases": self.releases}))

    def secure_hub(self) -> tuple[MockHub, Path]:
        """Points the program at a hub with the same files and HTTPS. Returns that and its self-signed certificate."""
        key, certificate = self.folder / "key.pem", self.folder / "certificate.pem"
        make = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=mock -addext subjectAltName=IP:127.0.0.1".split()
        subprocess.run([*make, "-keyout", key, "-out", certificate], check=True, capture_output=True)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate, key)
        secure = self.mock_hub(tls=context)
        secure.files = self.hub.files
        self.environment["HF_ENDPOINT"] = secure.url
        return secure, certificate

    def listed(self, name: str) -> dict[str, Any]:
        return next(r for r in self.report("list", "--devices", "cpu")["releases"] if r["name"] == name)

    def assert_holds(self, name: str, files: dict[str, bytes]) -> None:
        """The release's folder has these files, and no remains of their download."""
        found = {path.name: path.read_bytes() for path in (self.models_dir / name).iterdir()}
        self.assertEqual(set(found), {Path(path).name for path in files} | {"NOTICE", "SHA256SUMS"})
        for path, data in files.items():
            self.assertTrue(found[Path(path).name] == data, path)
