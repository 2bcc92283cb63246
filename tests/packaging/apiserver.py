"""A real kube-apiserver and its etcd, on the loopback of a network namespace of their own."""

import os
import secrets
import subprocess
from contextlib import ExitStack, contextmanager

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.support.programs import missing, require
from tests.support.server import eventually


@contextmanager
def apiserver(folder):
    """Yields `kubectl(*arguments, input=None) -> CompletedProcess`."""
    if os.geteuid() != 0:
        missing("a network namespace needs root")
    etcd, ip = require("etcd"), require("ip")
    server, client = require("kube-apiserver"), require("kubectl")
    token, log = secrets.token_hex(), folder / "log"
    (folder / "tokens.csv").write_text(f"{token},tester,1,system:masters\n")
    (folder / "accounts.key").write_bytes(_new_key())
    options = {"cwd": folder, "env": {"PATH": os.environ["PATH"], "HOME": str(folder)}}

    with ExitStack() as stack:
        output = stack.enter_context(log.open("wb"))

        def start(*command):
            process = subprocess.Popen(command, stdout=output, stderr=output, **options)
            stack.callback(process.wait)
            stack.callback(process.kill)
            return process

        def wait_for(process, condition):
            eventually(lambda: process.poll() is not None or condition(), 180)
            assert process.poll() is None, log.read_text()[-4000:]

        store = start("unshare", "--net", "sh", "-c", '"$0" link set lo up && exec "$1"', ip, etcd)
        wait_for(store, lambda: "ready to serve client requests" in log.read_text())
        inside = ["nsenter", f"--target={store.pid}", "--net"]

        def kubectl(*arguments, input=None):
            access = ["--server=https://127.0.0.1:6443", "--certificate-authority=apiserver.crt"]
            command = [*inside, client, *access, f"--token={token}", *arguments]
            return subprocess.run(command, input=input, capture_output=True, text=True, **options)

        api = start(
            *inside,
            server,
            "--etcd-servers=http://127.0.0.1:2379",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--cert-dir=.",
            "--token-auth-file=tokens.csv",
            "--service-account-issuer=https://127.0.0.1:6443",
            "--service-account-key-file=accounts.key",
            "--service-account-signing-key-file=accounts.key",
            "--service-cluster-ip-range=10.0.0.0/24",
        )
        wait_for(api, lambda: "Serving securely" in log.read_text())
        wait_for(api, lambda: kubectl("get", "--raw=/readyz").returncode == 0)
        yield kubectl


def _new_key():
    return ec.generate_private_key(ec.SECP256R1()).private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.TraditionalOpenSSL,
        serialization.NoEncryption(),
    )
