"""Writes two private keys for each algorithm into a folder, and the first one's public key as PEM and JWKS."""

import json
import sys
from pathlib import Path

import jwt
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, PublicFormat

GENERATORS = {
    "RS256": lambda: rsa.generate_private_key(65537, 2048),
    "ES256": lambda: ec.generate_private_key(ec.SECP256R1()),
    "EdDSA": ed25519.Ed25519PrivateKey.generate,
}

folder = Path(sys.argv[1])
pems, jwks = [], []
for algorithm, generate in GENERATORS.items():
    keys = {"known": generate(), "unknown": generate()}
    for name, key in keys.items():
        pem = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
        (folder / f"{algorithm}.{name}").write_bytes(pem)
    public = keys["known"].public_key()
    pems.append(public.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo))
    (folder / f"{algorithm}.public").write_bytes(pems[-1])
    jwks.append({**jwt.get_algorithm_by_name(algorithm).to_jwk(public, as_dict=True), "kid": algorithm})
(folder / "public.pem").write_bytes(b"".join(pems))
(folder / "public.json").write_text(json.dumps({"keys": jwks}))
