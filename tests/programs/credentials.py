"""An authority, certificates and tokens for a test's cluster."""

import os
from pathlib import Path

from harness import require, run

SERVER_NAME = "shards.stepwell.test"
ROLES = ("reader", "trainer", "shard")


class Secrets:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.tokens = {role: os.urandom(16).hex() for role in (*ROLES, "stranger")}
        for role, token in self.tokens.items():
            (folder / role).write_text(token + "\n")
        self._certify("ca")
        self._certify("other-ca")
        self._certify("shard", "ca", f"subjectAltName=DNS:{SERVER_NAME}")
        self._certify("caller", "ca", "basicConstraints=CA:FALSE")
        self._certify("impostor", "other-ca", "basicConstraints=CA:FALSE")

    def __getitem__(self, name: str) -> str:
        return str(self.folder / name)

    def _certify(self, name: str, issuer: str | None = None, extension: str = "") -> None:
        command = [require("openssl"), "req", "-x509", "-nodes", "-subj", f"/CN={name}"]
        command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1"]
        command += ["-keyout", self[f"{name}.key"], "-out", self[f"{name}.crt"]]
        if issuer:
            command += ["-CA", self[f"{issuer}.crt"], "-CAkey", self[f"{issuer}.key"]]
            command += ["-addext", extension]
        result = run(*command)
        assert result.returncode == 0, result.stderr

    def tls_flags(self) -> list[str]:
        return [
            *("--tls-cert", self["shard.crt"], "--tls-key", self["shard.key"]),
            *("--tls-ca", self["ca.crt"], "--tls-server-name", SERVER_NAME),
            *("--shard-token-file", self["shard"]),
        ]

    def flags(self) -> list[str]:
        tokens = ("--token-file", self["trainer"], "--read-token-file", self["reader"])
        return [*self.tls_flags(), *tokens]

    def env(self, role: str | None = "trainer", certificate: str | None = None) -> dict[str, str]:
        env = {"STEPWELL_TLS_CA": self["ca.crt"], "STEPWELL_TLS_SERVER_NAME": SERVER_NAME}
        if role:
            env["STEPWELL_TOKEN_FILE"] = self[role]
        if certificate:
            env["STEPWELL_TLS_CERT"] = self[f"{certificate}.crt"]
            env["STEPWELL_TLS_KEY"] = self[f"{certificate}.key"]
        return env

    def assert_hidden_in(self, text: str) -> None:
        key = Path(self["shard.key"]).read_text().splitlines()[1]
        assert not any(secret in text for secret in (*self.tokens.values(), key))
